"""The public functions that list files, read files and read from a service: their signatures and argument checks.

The work is done in `_sources` and `_formats`. Each function imports what it needs when it is called, which keeps
`import asyncpipe` fast.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload
from urllib.parse import urlsplit

from asyncpipe import _checks as checks
from asyncpipe._util import extras
from asyncpipe.dataset import Dataset

if TYPE_CHECKING:
    from asyncpipe._formats.base import Format

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
StorageOptions = Mapping[str, Any] | None
Index = bool | str | os.PathLike[str] | None

_MAX_RECORD_BYTES = 256 << 20


class _DefaultStr(str):
    """A default value that `is` can tell from an equal string that the user passed. Immutable."""


_DEFAULT_QUOTE = _DefaultStr('"')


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

    patterns = _check_patterns("patterns", patterns)
    return Dataset(ListFiles(patterns, checks.storage_options(storage_options), name="list_files"))


@overload
def read_text(  # type: ignore[overload-overlap]
    paths: Paths,
    *,
    encoding: Literal["bytes"],
    newline: Literal["\n"] | None = None,
    compression: str | None = "auto",
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
    index: Index = None,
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
    index: Index = None,
) -> Dataset[str]: ...
def read_text(
    paths: Paths,
    *,
    encoding: str = "auto",
    newline: Literal["\n"] | None = None,
    compression: str | None = "auto",
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
    index: Index = None,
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
        index: Gives the files random access and an exact length, for `block_shuffle`, `shuffle()`, `shard` and the
            like. `True` keeps the index in the user's cache folder, and a path or URL names another folder. It is built
            on first need. A file that cannot be read then ends the pass.

    >>> _ = (folder / "poem.txt").write_bytes(b"roses\\r\\nviolets")
    >>> list(ap.read_text(folder / "poem.txt"))
    ['roses', 'violets']
    """
    from asyncpipe._formats.text import Text, check_encoding

    checks.choice("newline", newline, (None, "\n"))
    format = Text(check_encoding(encoding, allow_bytes=True), _check_record_limit(max_record_bytes), newline)
    return _read_files("read_text", paths, format, compression, storage_options, index)


def read_jsonl(
    paths: Paths,
    *,
    encoding: str = "auto",
    compression: str | None = "auto",
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
    index: Index = None,
) -> Dataset[Any]:
    """One JSON value for each line that is not blank, nested at most 500 deep. The arguments are `read_text`'s.

    >>> _ = (folder / "a.jsonl").write_text('{"id": 1}\\n\\n[2, null]\\n')
    >>> list(ap.read_jsonl(folder / "a.jsonl"))
    [{'id': 1}, [2, None]]
    """
    from asyncpipe._formats.jsonl import JsonLines
    from asyncpipe._formats.text import check_encoding

    format = JsonLines(check_encoding(encoding), _check_record_limit(max_record_bytes))
    return _read_files("read_jsonl", paths, format, compression, storage_options, index)


def read_csv(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    types: Mapping[str, Callable[[str], Any]] | None = None,
    nulls: Iterable[str] | None = None,
    delimiter: str = "auto",
    quote: str | None = _DEFAULT_QUOTE,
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
    from asyncpipe._formats.text import check_encoding

    _check_delimiter(delimiter)
    format = Csv(
        columns=_check_columns(columns),
        types=_check_types(types),
        delimiter=delimiter,
        header=checks.flag("header", header),
        skip_rows="auto" if skip_rows == "auto" else checks.integer("skip_rows", skip_rows, 0, "'auto' or an integer"),
        encoding=check_encoding(encoding),
        max_record_bytes=_check_record_limit(max_record_bytes),
        quote=_check_quote(quote, DELIMITERS if delimiter == "auto" else delimiter),
        surely_quoted=quote is not _DEFAULT_QUOTE,
        nulls=_check_nulls(nulls),
    )
    return _read_files("read_csv", paths, format, compression, storage_options)


def read_tfrecord(
    paths: Paths,
    *,
    compression: str | None = "auto",
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
    index: Index = None,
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

    format = TFRecord(_check_record_limit(max_record_bytes))
    return _read_files("read_tfrecord", paths, format, compression, storage_options, index)


def read_fixed_length(
    paths: Paths,
    record_bytes: int,
    *,
    header_bytes: int = 0,
    footer_bytes: int = 0,
    compression: str | None = "auto",
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
    index: Index = None,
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
    if record_bytes > _check_record_limit(max_record_bytes):
        raise ValueError(f"record_bytes ({record_bytes:,}) is over max_record_bytes ({max_record_bytes:,}); raise that")
    return _read_files("read_fixed_length", paths, format, compression, storage_options, index)


def read_tar(
    paths: Paths,
    *,
    compression: str | None = "auto",
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
    index: Index = None,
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

    return _read_files(
        "read_tar", paths, Tar(_check_record_limit(max_record_bytes)), compression, storage_options, index
    )


def read_parquet(
    paths: Paths,
    *,
    columns: Iterable[str] | None = None,
    arrays: bool = False,
    max_record_bytes: int = _MAX_RECORD_BYTES,
    storage_options: StorageOptions = None,
    index: Index = None,
) -> Dataset[dict[str, Any]]:
    """A dict for each row, streamed by row group; only `columns` are read, if given. Needs pyarrow.

    A path may also be the folder of a table, as Spark or pyarrow writes it. Names that start with `_` or `.` are then
    passed over, and `key=value` folders become columns. The other arguments are `read_text`'s.

    Values are Python's own, so `batch` makes int64 and float64 of them. With `arrays=True` it keeps the file's dtypes:

    - An integer, a float or a bool is a NumPy scalar, also in a struct or a map. An integer from a folder's name is an
      int64. A null, or a null list, is None.
    - A list of them is a writable array of its own, even if it is empty. With a null in it, it stays a list.
    - A list of lists is one array if its members are arrays of one shape, and otherwise a list of them.
    - A `fixed_shape_tensor` is an array of its shape. Other extension types, decimals, times and text do not change.

    >>> import pyarrow, pyarrow.parquet
    >>> pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2], "text": ["a", "b"]}), folder / "a.parquet")
    >>> list(ap.read_parquet(folder / "a.parquet", columns=["text"]))
    [{'text': 'a'}, {'text': 'b'}]
    >>> tokens = pyarrow.array([[1, 2], [3]], pyarrow.list_(pyarrow.int32()))
    >>> pyarrow.parquet.write_table(pyarrow.table({"tokens": tokens}), folder / "b.parquet")
    >>> list(ap.read_parquet(folder / "b.parquet", arrays=True))
    [{'tokens': array([1, 2], dtype=int32)}, {'tokens': array([3], dtype=int32)}]
    """
    from asyncpipe._formats.parquet import Parquet

    format = Parquet(
        _check_columns(columns), _check_record_limit(max_record_bytes), arrays=checks.flag("arrays", arrays)
    )
    return _read_files("read_parquet", paths, format, None, storage_options, index)


def read_remote(
    url: str, *, token: str | None = None, shard: tuple[int, int] | None = None, reconnect_timeout: float = 30.0
) -> Dataset[Any]:
    """The elements of a dataset that `asyncpipe.service` or `asyncpipe serve` serves. Needs aiohttp.

    After a cut or a restart of the server it reconnects by itself, and no element is lost or repeated. An element that
    fails on the server fails here, in its place.

    Args:
        url: Ends in `/datasets/NAME`.
        token: The service's, if it has one.
        shard: `(num_shards, index)`. The server computes and sends only that part.
        reconnect_timeout: Seconds to keep trying while the server is away or full.

    >>> ap.read_remote("http://127.0.0.1:8080/datasets/train", shard=(4, 0)).batch(32)
    Dataset(read_remote(train).batch(32))
    """
    from asyncpipe._codec import wire
    from asyncpipe._sources.service_client.stage import ReadRemote, ServedShard

    address = _check_service_url(url)
    shard = checks.shard(shard)
    if shard is not None and shard[0] > wire.MAX_SHARDS:
        raise ValueError(f"shard's num_shards must be at most {wire.MAX_SHARDS}, not {shard[0]}")
    reconnect_timeout = checks.seconds("reconnect_timeout", reconnect_timeout, zero=True)
    token = wire.checked_token(token)
    extras.require("aiohttp", "read_remote")
    dataset_name = urlsplit(address).path.rpartition("/")[2]
    node = ReadRemote(address, token, shard, reconnect_timeout, name=f"read_remote({dataset_name})")
    return Dataset(node if shard is None else ServedShard(node, *shard, name=node.name))


def _read_files(
    name: str, paths: Paths, format: Format, compression: object, storage_options: object, index: object = None
) -> Dataset[Any]:
    """The dataset of the reader called `name`."""
    from asyncpipe._io.compression import normalize_compression
    from asyncpipe._sources.read_files import ReadFiles

    patterns = _check_patterns("paths", paths)
    arguments = patterns, format, normalize_compression(compression), checks.storage_options(storage_options)
    if index is None or index is False:
        return Dataset(ReadFiles(*arguments, name=name))

    from asyncpipe._index.scan import Reader
    from asyncpipe._sources.read_indexed import ReadIndexed

    return Dataset(ReadIndexed((Reader(*arguments, _check_index_place(index)),), name=name))


# Each check raises TypeError or ValueError, or returns the argument in the form that a node or a format keeps. The
# order of a set differs from process to process, so sets are sorted.


def _check_record_limit(max_record_bytes: object) -> int:
    return checks.integer("max_record_bytes", max_record_bytes, 1)


def _check_patterns(argument: str, value: object) -> tuple[str, ...]:
    from asyncpipe._io.paths import redact

    if isinstance(value, Dataset):
        raise TypeError(f"{argument} must be paths, not a dataset; use dataset.interleave(reader, cycle_length)")
    if hasattr(value, "read"):
        raise TypeError(f"{argument} must be paths, not an open file; pass its path, or use from_iterable")
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    if not items:
        raise ValueError(f"{argument} is empty; pass at least one path or pattern")
    patterns = []
    for item in items:
        if not isinstance(item, str | bytes | os.PathLike):
            # The message gives only the type, because the value may contain a URL with credentials.
            raise TypeError(f"{argument} must be a path, a pattern or a list of them, not {type(item).__name__}")
        pattern = checks.path(argument, str(os.fsdecode(item)))
        if "\0" in pattern:
            raise ValueError(f"{argument} has {redact(pattern)!r}, which cannot name a file")
        patterns.append(pattern)
    return tuple(sorted(patterns) if isinstance(value, set | frozenset) else patterns)


def _check_index_place(index: object) -> str | None:
    if index is True:
        return None
    if not isinstance(index, str | os.PathLike):
        raise TypeError(f"index must be True, or the path or URL of a folder, not {type(index).__name__}")
    return checks.path("index", index)


def _check_columns(value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of names, not {value!r}")
    if not names or len(set(names)) < len(names):
        raise ValueError(f"columns must name at least one column, and each only once, not {list(names)!r}")
    return tuple(map(str, sorted(names) if isinstance(value, set | frozenset) else names))


def _check_delimiter(value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f"delimiter must be 'auto' or one character, not {value!r}")
    if value != "auto" and (len(value) != 1 or value in '"\r\n'):
        raise ValueError(f"delimiter must be 'auto' or one character other than a quote or line end, not {value!r}")


def _check_quote(value: object, delimiters: str) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError(f"quote must be one character or None, not {value!r}")
    if len(value) != 1 or value in f"{delimiters} \r\n":
        raise ValueError(
            f"quote must be None or one character other than a delimiter, space or line end, not {value!r}"
        )
    return str(value)  # a plain `str`, also for the default


def _check_nulls(value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    spellings = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else None
    if spellings is None or not all(isinstance(spelling, str) for spelling in spellings):
        raise TypeError(f"nulls must be a list of strings, like ['NA', '-999'], not {value!r}")
    return tuple(sorted({spelling.strip() for spelling in spellings}))


def _check_types(value: object) -> tuple[tuple[str, Callable[[str], Any]], ...]:
    if value is None:
        return ()
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and callable(fn) for key, fn in value.items()):
        raise TypeError(f"types must be a dict from a column's name to a function, like {{'age': int}}, not {value!r}")
    return tuple(value.items())


def _check_service_url(url: Any) -> str:
    from asyncpipe._io.paths import is_http, redact

    # aiohttp hands out instances of `yarl.URL`. The class is recognized by its name, so that yarl need not be imported.
    if not isinstance(url, str) and type(url).__name__ != "URL":
        raise TypeError(f"url must be a str, not {type(url).__name__}")
    address = str(url)
    try:
        parts = urlsplit(address)
        is_valid = is_http(address) and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        # Credentials are not recognized in a malformed URL, so everything that could be one is cut off.
        redacted = redact(address).rpartition("@")[2].partition("?")[0]
        raise ValueError(f"url must be like http://HOST:PORT/datasets/NAME, not {redacted!r}")
    if parts.username is not None or parts.query:
        raise ValueError("url must have no credentials and no query; use the arguments token and shard")
    return address
