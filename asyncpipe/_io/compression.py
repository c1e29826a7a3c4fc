"""The compression formats: their decompressors, behind one interface, and how to recognise them."""

import contextlib
import re
import sys
import zlib
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from asyncpipe._io.stream import Stream
from asyncpipe._util.extras import require
from asyncpipe.errors import DataError

_TRIAL_BYTES = 4096
_XZ_MEMORY = 1 << 30  # a header may ask for 4 GiB; the strongest preset needs 65 MiB
_ZSTD_WINDOW_LOG = 31 if sys.maxsize > 2**32 else 30  # the most that `zstd --long` writes; filled only as it is used
_TEXT = re.compile(rb"\xff\xfe|\xfe\xff|[^\x00-\x08\x0e-\x1f]*\Z")


class Decompressor(Protocol):
    """The interface that `bz2`, `lzma` and `zstd` share. One object reads one member."""

    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _Inflater:
    def __init__(self, wbits: int) -> None:
        self._inner = zlib.decompressobj(wbits)
        self.eof = False
        self.needs_input = True
        self.unused_data = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        inner = self._inner
        output = inner.decompress(inner.unconsumed_tail + data, max_length)
        self.needs_input = not inner.unconsumed_tail and len(output) < max_length
        self.eof, self.unused_data = inner.eof, inner.unused_data
        return output


def _zstd() -> Any:
    return require("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "zstd", "backports.zstd")


class Compression(NamedTuple):
    decompressor: Callable[[], Decompressor]
    compressor: Callable[[], Any]  # with `compress` and `flush`
    signatures: tuple[bytes, ...]
    suffixes: tuple[str, ...]


# Python may be built without bz2 or lzma, so they are imported only for a file that needs them.
COMPRESSIONS = {
    "gzip": Compression(
        lambda: _Inflater(31), lambda: zlib.compressobj(wbits=31), (b"\x1f\x8b\x08",), (".gz", ".gzip", ".tgz")
    ),
    "zlib": Compression(lambda: _Inflater(15), zlib.compressobj, (), (".zz", ".zlib")),
    "zstd": Compression(
        lambda: _zstd().ZstdDecompressor(options={_zstd().DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}),
        lambda: _zstd().ZstdCompressor(),
        (b"\x28\xb5\x2f\xfd", *(bytes([0x50 + kind]) + b"\x2a\x4d\x18" for kind in range(16))),  # skippable frames
        (".zst", ".zstd", ".tzst"),
    ),
    "bzip2": Compression(
        lambda: import_module("bz2").BZ2Decompressor(),
        lambda: import_module("bz2").BZ2Compressor(),
        tuple(b"BZh%d%b" % (level, first) for level in range(1, 10) for first in (b"1AY&SY", b"\x17rE8P\x90")),
        (".bz2", ".tbz2"),
    ),
    "xz": Compression(
        lambda: import_module("lzma").LZMADecompressor(memlimit=_XZ_MEMORY),
        lambda: import_module("lzma").LZMACompressor(),
        (b"\xfd7zXZ\x00",),
        (".xz", ".txz"),
    ),
}
_ALIASES = {"gz": "gzip", "bz2": "bzip2", "zst": "zstd", "zstandard": "zstd", "lzma": "xz"}
_CODINGS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "zlib", "zstd": "zstd", "bzip2": "bzip2", "xz": "xz"}
_OTHER_CODINGS = {"aes128gcm", "br", "compress", "dcb", "dcz", "exi", "lz4", "pack200-gzip", "snappy", "x-compress"}


def compression_name(value: object, *, auto: bool = True) -> str | None:
    """The checked form of a `compression` argument. TensorFlow's "GZIP", "ZLIB" and "" are understood."""
    if value is None or value == "":
        return None
    choices = [*(["auto"] if auto else []), *COMPRESSIONS]
    expected = f"compression must be None or one of {', '.join(map(repr, choices))}, not {value!r}"
    if not isinstance(value, str):
        raise TypeError(expected)
    name = _ALIASES.get(value.lower(), value.lower())
    if name not in choices:
        raise ValueError(expected)
    return name


def content_codings(header: str, stream: Stream) -> list[str]:
    """The compressions that a Content-Encoding names, the outermost first. Other words, such as "utf-8", are common."""
    words = [word.strip().lower() for word in reversed(header.split(","))]
    if unreadable := _OTHER_CODINGS.intersection(words):
        raise DataError(
            f"{stream.name}: the server sends it with Content-Encoding: {min(unreadable)}, which cannot be read; "
            "store it plain, or with gzip or zstd"
        )
    return [_CODINGS[word] for word in words if word in _CODINGS]


def signed(stream: Stream) -> str | None:
    """The compression of `stream`, from its first bytes, which stay unread."""
    first = stream.peek(1)
    if not first:
        return None
    for name, compression in COMPRESSIONS.items():
        if any(signature[:1] == first and stream.starts_with(signature) for signature in compression.signatures):
            return name
    return "zlib" if _is_zlib(stream) else None


def detect(stream: Stream) -> str | None:
    """Like `signed`, but a file with a compression's suffix must be either that or text."""
    if (name := signed(stream)) or not stream.peek(1):
        return name
    # A file that a browser unpacked keeps its suffix, and is text. Anything else that is so named has a damaged
    # signature, and must give an error rather than records.
    for name, compression in COMPRESSIONS.items():
        if stream.name.lower().endswith(compression.suffixes):
            head = stream.peek(64)
            cut = any(signature.startswith(head) for signature in compression.signatures or (b"x",))
            return name if cut or not _TEXT.match(head) else None
    return None


def _is_zlib(stream: Stream) -> bool:
    """zlib has no signature, only two check bytes that text can begin with ("x^2"), so the data is tried."""
    if stream.peek(1)[0] & 0x8F != 8 or len(header := stream.peek(2)) < 2 or int.from_bytes(header) % 31:
        return False
    trial, tried = zlib.decompressobj(), 0
    with contextlib.suppress(zlib.error):
        while tried < _TRIAL_BYTES and not trial.eof:
            if not stream.fill(tried + 1):
                return header in (b"\x78\x01", b"\x78\x9c", b"\x78\xda")  # cut short, and not the start of a text
            piece = stream.peek(min(stream.in_hand, _TRIAL_BYTES))[tried:]
            trial.decompress(piece)
            tried += len(piece)
        return trial.eof or not _TEXT.match(stream.peek(tried))
    return False
