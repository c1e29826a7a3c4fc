"""The sources that list and read files: their signatures, docstrings and argument checks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from asyncpipe import _checks as checks
from asyncpipe.dataset import Dataset

if TYPE_CHECKING:
    from asyncpipe._formats.reader import Format

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
StorageOptions = Mapping[str, Any] | None

_MAX_RECORD_BYTES = 256 << 20


class _Default(str):
    """A default that can be told from the same value given on purpose."""


_USUAL_QUOTE = _Default('"')


def list_files(patterns: Paths, *, storage_options: StorageOptions = None) -> Dataset[str]:
    """The paths of the files that match, sorted, each once. They are listed when a pass starts.

    Args:
        patterns: A path or an fsspec URL, or a list of them. Each may have wildcards (`*`, `?`, `[ab]`, and `**` for
            any depth), ranges (`{000..127}`) and choices (`{train,test}`). A name that exists is never taken for a
            pattern. One that matches nothing raises `FileNotFoundError`.
        storage_options: For the URL's fsspec filesystem, and also `idle_timeout` (30 seconds) and `max_retries` (6).

    >>> for name in ("b.txt", "a.txt", "c.csv"):
    ...     (folder / name).touch()
    >>> [os.path.basename(path) for path in ap.list_files(folder / "*.txt")]
    ['a.txt', 'b.txt']
    """
    from asyncpipe._sources.list_files import ListFiles

    given = _patterns("patterns", patterns)
    return Dataset(ListFiles(given, _storage_options(storage_options), name="list_files"))


@overload
def read_text(  # type: ignore[overload-overlap]
    paths: Paths,
    *,
    encoding: Literal["bytes"],
    newline: Literal["\n"] | None = None,
    compression: str | None = "auto",
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> Dataset[bytes]: ...
@overload
def read_text(
    paths: Paths,
    *,
    encoding: str = "auto",
    newline: Literal["\n"] | None = None,
    compression: str | None = "auto",
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> Dataset[str]: ...
def read_text(
    paths: Paths,
    *,
    encoding: str = "auto",
    newline: Literal["\n"] | None = None,
    compression: str | None = "auto",
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> Dataset[Any]:
    """The lines of text files, without their ends (LF, CRLF or CR).

    A bad line is one `DataError`, and reading goes on. A file that breaks gives one error, and the next file is read.

    Args:
        paths: A path, URL or pattern as for `list_files`, or a list of them, read in that order.
        encoding: `"auto"` is UTF-8, and `"bytes"` gives the lines undecoded. A byte-order mark overrides a name.
        newline: `"\\n"` ends lines at LF or CRLF only, so a stray CR stays in its line.
        compression: `"auto"` tells by the first bytes. Else `"gzip"`, `"zlib"`, `"zstd"`, `"bzip2"`, `"xz"` or `None`.
        max_record_bytes: A longer record is refused, and no more than this much of it is held.
        storage_options: As for `list_files`.

    >>> _ = (folder / "poem.txt").write_bytes(b"roses\\r\\nviolets")
    >>> list(ap.read_text(folder / "poem.txt"))
    ['roses', 'violets']
    """
    from asyncpipe._formats.lines import encoding_name
    from asyncpipe._formats.text import Text

    checks.choice("newline", newline, (None, "\n"))
    format = Text(encoding_name(encoding, allow_bytes=True), _limit(max_record_bytes), newline)
    return _read("read_text", paths, format, compression, storage_options)


def read_jsonl(
    paths: Paths,
    *,
    encoding: str = "auto",
    compression: str | None = "auto",
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> Dataset[Any]:
    """One JSON value for each line that is not blank, nested at most 500 deep. The arguments are `read_text`'s.

    >>> _ = (folder / "a.jsonl").write_text('{"id": 1}\\n\\n[2, null]\\n')
    >>> list(ap.read_jsonl(folder / "a.jsonl"))
    [{'id': 1}, [2, None]]
    """
    from asyncpipe._formats.jsonl import JsonLines
    from asyncpipe._formats.lines import encoding_name

    format = JsonLines(encoding_name(encoding), _limit(max_record_bytes))
    return _read("read_jsonl", paths, format, compression, storage_options)


def read_csv(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    types: Mapping[str, Callable[[str], Any]] | None = None,
    nulls: Iterable[str] | None = None,
    delimiter: str = "auto",
    quote: str | None = _USUAL_QUOTE,
    header: bool = True,
    skip_rows: int | Literal["auto"] = "auto",
    encoding: str = "auto",
    compression: str | None = "auto",
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> Dataset[dict[str, Any]]:
    """A dict for each row that is not blank. Each file has its own header. The other arguments are `read_text`'s.

    Args:
        columns: The columns to keep, in this order. Names here and in `types` match in any letter case, and the keys
            are spelled as you spell them.
        types: A converter for each column that should not stay a `str`. An empty cell there is `None`. `float` and
            `int` take decimal commas and thousands marks, and `bool` takes true, false, yes, no, 1 and 0.
        nulls: The spellings of a missing value in a converted column. By default `NA`, `N/A`, `n/a`, `NULL`, `null`
            and `#N/A` are `None` where the converter rejects them.
        delimiter: One character. `"auto"` chooses among `,` `;` tab and `|`, or obeys a first line like `sep=;`.
        quote: The character around a cell that holds a delimiter or a line end, or `None` for a file without quoting.
            Unless it is given, lines of a tab-separated file that could be one row or several are an error.
        header: If false, `columns` names every column; without it they are `column_0`, `column_1` and so on.
        skip_rows: The number of lines above the table. `"auto"` skips a title.

    >>> _ = (folder / "a.csv").write_text("Name;Height\\nAnn;1,62\\nBo;\\n")
    >>> list(ap.read_csv(folder / "a.csv", types={"height": float}))
    [{'Name': 'Ann', 'height': 1.62}, {'Name': 'Bo', 'height': None}]
    """
    from asyncpipe._formats.csv.format import Csv
    from asyncpipe._formats.csv.layout import DELIMITERS
    from asyncpipe._formats.lines import encoding_name

    if not isinstance(delimiter, str):
        raise TypeError(f"delimiter must be 'auto' or one character, not {delimiter!r}")
    if delimiter != "auto" and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"delimiter must be 'auto' or one character other than a quote or line end, not {delimiter!r}")
    format = Csv(
        _columns(columns),
        _types(types),
        delimiter,
        checks.flag("header", header),
        "auto" if skip_rows == "auto" else checks.integer("skip_rows", skip_rows, 0, "'auto' or an integer"),
        encoding_name(encoding),
        _limit(max_record_bytes),
        _quote(quote, DELIMITERS if delimiter == "auto" else delimiter),
        quote is not _USUAL_QUOTE,
        _nulls(nulls),
    )
    return _read("read_csv", paths, format, compression, storage_options)


def read_tfrecord(
    paths: Paths,
    *,
    compression: str | None = "auto",
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> Dataset[bytes]:
    """The records of TFRecord files, with both checksums verified. The arguments are `read_text`'s.

    `asyncpipe.tfrecord` parses the records and writes such files.

    >>> from asyncpipe.tfrecord import Writer
    >>> with Writer(folder / "a.tfrecord") as writer:
    ...     writer.write(b"one")
    >>> list(ap.read_tfrecord(folder / "a.tfrecord"))
    [b'one']
    """
    from asyncpipe._formats.tfrecord import TFRecord

    format = TFRecord(_limit(max_record_bytes))
    return _read("read_tfrecord", paths, format, compression, storage_options)


def read_fixed_length(
    paths: Paths,
    record_bytes: int,
    *,
    header_bytes: int = 0,
    footer_bytes: int = 0,
    compression: str | None = "auto",
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> Dataset[bytes]:
    """Records of `record_bytes` each, between each file's header and footer. The other arguments are `read_text`'s.

    Bytes that are left over are a `DataError`.

    >>> _ = (folder / "a.bin").write_bytes(b"#aabbcc")
    >>> list(ap.read_fixed_length(folder / "a.bin", 2, header_bytes=1))
    [b'aa', b'bb', b'cc']
    """
    from asyncpipe._formats.fixed import FixedLength

    format = FixedLength(
        checks.integer("record_bytes", record_bytes, 1),
        checks.integer("header_bytes", header_bytes, 0),
        checks.integer("footer_bytes", footer_bytes, 0),
    )
    if record_bytes > _limit(max_record_bytes):
        raise ValueError(f"record_bytes ({record_bytes:,}) is over max_record_bytes ({max_record_bytes:,}); raise that")
    return _read("read_fixed_length", paths, format, compression, storage_options)


def read_tar(
    paths: Paths,
    *,
    compression: str | None = "auto",
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> Dataset[dict[str, Any]]:
    """WebDataset samples: neighbouring members whose names agree up to the first dot. The arguments are `read_text`'s.

    A sample has its `"__key__"`, and each member's bytes under its extension in lower case. Nothing is decoded,
    unpickled or written to disk. Folders, hidden files and names with no extension are skipped. A sample with a hard
    link is an error. A symbolic link, which is skipped, and members of one sample that lie apart give a warning.

    >>> import tarfile
    >>> _ = (folder / "cat.cls").write_text("3")
    >>> with tarfile.open(folder / "a.tar", "w") as archive:
    ...     archive.add(folder / "cat.cls", "train/cat.cls")
    >>> list(ap.read_tar(folder / "a.tar"))
    [{'__key__': 'train/cat', 'cls': b'3'}]
    """
    from asyncpipe._formats.tar import Tar

    return _read("read_tar", paths, Tar(_limit(max_record_bytes)), compression, storage_options)


def read_parquet(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
) -> Dataset[dict[str, Any]]:
    """A dict for each row, streamed by row group; only `columns` are read, if given. Needs pyarrow.

    A path may also be the folder of a table, as Spark or pyarrow writes it. Names that start with `_` or `.` are then
    passed over, and `key=value` folders become columns. The other arguments are `read_text`'s.

    >>> import pyarrow, pyarrow.parquet
    >>> pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2], "text": ["a", "b"]}), folder / "a.parquet")
    >>> list(ap.read_parquet(folder / "a.parquet", columns=["text"]))
    [{'text': 'a'}, {'text': 'b'}]
    """
    from asyncpipe._formats.parquet import Parquet

    format = Parquet(_columns(columns), _limit(max_record_bytes))
    return _read("read_parquet", paths, format, None, storage_options)


def _read(reader: str, paths: Paths, format: Format, compression: object, options: object) -> Dataset[Any]:
    from asyncpipe._io.compression import compression_name
    from asyncpipe._sources.read_files import ReadFiles

    patterns = _patterns("paths", paths)
    return Dataset(ReadFiles(patterns, format, compression_name(compression), _storage_options(options), name=reader))


def _limit(max_record_bytes: object) -> int:
    return checks.integer("max_record_bytes", max_record_bytes, 1)


def _patterns(argument: str, value: object) -> tuple[str, ...]:
    from asyncpipe._io.names import shown

    if isinstance(value, Dataset):
        raise TypeError(f"{argument} must be paths, not a dataset; use dataset.interleave(reader, cycle_length)")
    if hasattr(value, "read"):
        raise TypeError(f"{argument} must be paths, not an open file; pass its path, or use from_iterable")
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    if not items:
        raise ValueError(f"{argument} is empty; pass at least one path or pattern")
    patterns = []
    for item in items:
        if not isinstance(item, str | bytes | os.PathLike):  # its value stays out of the message: it may hold a URL
            raise TypeError(f"{argument} must be a path, a pattern or a list of them, not {type(item).__name__}")
        patterns.append(checks.path(argument, str(os.fsdecode(item))))
        if "\0" in patterns[-1]:
            raise ValueError(f"{argument} has {shown(patterns[-1])!r}, which cannot name a file")
    # A set's order differs from process to process.
    return tuple(sorted(patterns) if isinstance(value, set | frozenset) else patterns)


def _storage_options(value: object) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(value).__name__}")
    checks.integer("storage_options['max_retries']", value.get("max_retries", 0), 0)
    if value.get("idle_timeout") is not None:
        checks.seconds("storage_options['idle_timeout']", value["idle_timeout"])
    return dict(value)


def _columns(value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of names, not {value!r}")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"columns must name at least one column, and each only once, not {list(names)!r}")
    return tuple(map(str, sorted(names) if isinstance(value, set | frozenset) else names))


def _quote(value: object, delimiters: str) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"quote must be one character or None, not {value!r}")
    if value is not None and (len(value) != 1 or value in f"{delimiters} \r\n"):
        raise ValueError(
            f"quote must be None or one character other than a delimiter, space or line end, not {value!r}"
        )
    return None if value is None else str(value)


def _nulls(value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    spellings = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else None
    if spellings is None or not all(isinstance(spelling, str) for spelling in spellings):
        raise TypeError(f"nulls must be a list of strings, like ['NA', '-999'], not {value!r}")
    return tuple(sorted({spelling.strip() for spelling in spellings}))


def _types(value: object) -> tuple[tuple[str, Callable[[str], Any]], ...]:
    if value is None:
        return ()
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and callable(fn) for key, fn in value.items()):
        raise TypeError(f"types must be a dict from a column's name to a function, like {{'age': int}}, not {value!r}")
    return tuple(value.items())
