"""The compression formats: their names, how to recognise them, and reading the bytes inside a compressed file."""

import contextlib
import re
import sys
import zlib
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from asyncpipe._io.byte_reader import ByteReader
from asyncpipe._io.inflate import Inflater, Refused, can_inflate
from asyncpipe._util.extras import require
from asyncpipe.errors import DataError

# The most that one call of a decompressor takes and gives. The second bounds memory however well the data compresses.
_INPUT_BYTES = 1 << 16
_OUTPUT_BYTES = 1 << 18
_MAX_READ_BYTES = 1 << 20  # An `Inflater` joins the output of several calls, up to this much.
_PADDING_STEP_BYTES = 4096  # Zeros between members are skipped this many at a time.

_GZIP_WBITS = 16 + zlib.MAX_WBITS  # Adding 16 makes zlib read and write gzip's header and trailer.
# A window of 1 GiB, and the decoder itself. A header may ask for 4 GiB, while the strongest preset needs 65 MiB.
_XZ_MEMORY_LIMIT = (1 << 30) + (1 << 20)
# The longest window that `zstd --long` writes. Its memory is touched only as far as the data fills it.
_ZSTD_WINDOW_LOG = 31 if sys.maxsize > 2**32 else 30

_ZLIB_TRIAL_BYTES = 4096  # Text is very unlikely to be valid zlib data for this long.
_USUAL_ZLIB_HEADERS = (b"\x78\x01", b"\x78\x9c", b"\x78\xda")  # The fourth usual one is left out: it spells "x^".
_TEXT_SAMPLE_BYTES = 64
# Text starts with a UTF-16 byte-order mark, or has no control characters but white space.
_TEXT = re.compile(rb"\xff\xfe|\xfe\xff|[^\x00-\x08\x0e-\x1f]*\Z")


class Decompressor(Protocol):
    """The incremental interface that `bz2`, `lzma` and `zstd` share. One object reads one member, on one thread."""

    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _ZlibDecompressor:
    """Adapts `zlib.decompressobj`, which hands unconsumed input back to its caller, to `Decompressor`."""

    def __init__(self, wbits: int) -> None:
        self._inner = zlib.decompressobj(wbits)
        self.eof = False
        self.needs_input = True
        self.unused_data = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        inner = self._inner
        output = inner.decompress(inner.unconsumed_tail + data, max_length)
        self.needs_input = not inner.unconsumed_tail and len(output) < max_length
        self.eof = inner.eof
        self.unused_data = inner.unused_data
        return output


def _zstd() -> Any:
    return require("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "zstd", "backports.zstd")


def _zstd_decompressor() -> Any:
    zstd = _zstd()
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG})


class Compression(NamedTuple):
    """An immutable description of one compression format."""

    decompressor: Callable[[], Decompressor]
    compressor: Callable[[], Any]  # Makes an object with `compress` and `flush`.
    signatures: tuple[bytes, ...]  # The magic bytes that a file may start with.
    suffixes: tuple[str, ...]
    # About the memory that reading a usual file takes. `block_shuffle`'s order depends on it, so it can never change.
    reader_bytes: int
    block_bytes: int  # To give a byte, a decompressor may need the input of so much output after it.


_ZSTD_SKIPPABLE_FRAMES = tuple(bytes([0x50 + variant]) + b"\x2a\x4d\x18" for variant in range(16))
# "BZh9" could begin a text, so the signatures include the next marker: that of a block, or of an empty file's end.
_BZIP2_SIGNATURES = tuple(
    b"BZh%d%b" % (level, marker) for level in range(1, 10) for marker in (b"1AY&SY", b"\x17rE8P\x90")
)

# The keys are part of a stored format: a reader's saved state holds the name of its file's compression.
# Python may be built without bz2 or lzma, so those are imported only for a file that needs them.
COMPRESSIONS = {
    "gzip": Compression(
        decompressor=lambda: _ZlibDecompressor(_GZIP_WBITS),
        compressor=lambda: zlib.compressobj(wbits=_GZIP_WBITS),
        signatures=(b"\x1f\x8b\x08",),
        suffixes=(".gz", ".gzip", ".tgz"),
        reader_bytes=1 << 19,
        block_bytes=4096,
    ),
    "zlib": Compression(
        decompressor=lambda: _ZlibDecompressor(zlib.MAX_WBITS),
        compressor=zlib.compressobj,
        signatures=(),
        suffixes=(".zz", ".zlib"),
        reader_bytes=1 << 19,
        block_bytes=4096,
    ),
    "zstd": Compression(
        decompressor=_zstd_decompressor,
        compressor=lambda: _zstd().ZstdCompressor(),
        signatures=(b"\x28\xb5\x2f\xfd", *_ZSTD_SKIPPABLE_FRAMES),
        suffixes=(".zst", ".zstd", ".tzst"),
        reader_bytes=3 << 20,
        block_bytes=1 << 17,
    ),
    "bzip2": Compression(
        decompressor=lambda: import_module("bz2").BZ2Decompressor(),
        compressor=lambda: import_module("bz2").BZ2Compressor(),
        signatures=_BZIP2_SIGNATURES,
        suffixes=(".bz2", ".tbz2"),
        reader_bytes=4 << 20,
        block_bytes=900_000,
    ),
    "xz": Compression(
        decompressor=lambda: import_module("lzma").LZMADecompressor(memlimit=_XZ_MEMORY_LIMIT),
        compressor=lambda: import_module("lzma").LZMACompressor(),
        signatures=(b"\xfd7zXZ\x00",),
        suffixes=(".xz", ".txz"),
        reader_bytes=9 << 20,
        block_bytes=4096,
    ),
}
_ALIASES = {"gz": "gzip", "bz2": "bzip2", "zst": "zstd", "zstandard": "zstd", "lzma": "xz"}
# The values of HTTP's Content-Encoding: those that name one of our compressions, and those that we cannot undo.
_CODINGS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "zlib", "zstd": "zstd", "bzip2": "bzip2", "xz": "xz"}
_OTHER_CODINGS = {"aes128gcm", "br", "compress", "dcb", "dcz", "exi", "lz4", "pack200-gzip", "snappy", "x-compress"}


def normalize_compression(value: object, *, auto: bool = True) -> str | None:
    """Check a `compression` argument, and return a key of `COMPRESSIONS`, "auto" if that is allowed, or None.

    TensorFlow's spellings "GZIP", "ZLIB" and "" are accepted.
    """
    if value is None or value == "":
        return None
    choices = ["auto", *COMPRESSIONS] if auto else list(COMPRESSIONS)
    expected = f"compression must be None or one of {', '.join(map(repr, choices))}, not {value!r}"
    if not isinstance(value, str):
        raise TypeError(expected)
    name = _ALIASES.get(value.lower(), value.lower())
    if name not in choices:
        raise ValueError(expected)
    return name


def parse_content_encoding(header: str, reader: ByteReader) -> list[str]:
    """The compressions that the Content-Encoding of `reader`'s file names, the outermost first.

    Unknown words are ignored, because servers often put a character set such as "utf-8" there.
    """
    words = [word.strip().lower() for word in reversed(header.split(","))]
    if unsupported := _OTHER_CODINGS.intersection(words):
        raise DataError(
            f"{reader.name}: the server sends it with Content-Encoding: {min(unsupported)}, which cannot be read; "
            "store it plain, or with gzip or zstd"
        )
    return [_CODINGS[word] for word in words if word in _CODINGS]


def detect_by_signature(reader: ByteReader) -> str | None:
    """The compression that `reader`'s first bytes show, or None. The bytes stay unread."""
    first_byte = reader.peek(1)
    if not first_byte:
        return None
    for name, compression in COMPRESSIONS.items():
        if any(signature[:1] == first_byte and reader.starts_with(signature) for signature in compression.signatures):
            return name
    return "zlib" if _is_zlib(reader) else None


def detect_compression(reader: ByteReader) -> str | None:
    """The compression to read a file with: the one that its first bytes show, or the one whose signature is damaged.

    The suffix never overrules the contents. It only keeps a file such as `a.gz`, whose signature is damaged or cut
    short, from being taken for plain records: decompressing it raises the right error. Text is exempt, because a
    browser that unpacks a download keeps its suffix.
    """
    if name := detect_by_signature(reader):
        return name
    if not reader.peek(1):
        return None
    for name, compression in COMPRESSIONS.items():
        if reader.name.lower().endswith(compression.suffixes):
            head = reader.peek(_TEXT_SAMPLE_BYTES)
            signatures = compression.signatures or (b"x",)  # zlib has none, but nearly always starts with this byte.
            is_cut_short = any(signature.startswith(head) for signature in signatures)
            return name if is_cut_short or not _TEXT.match(head) else None
    return None


def _is_zlib(reader: ByteReader) -> bool:
    """Whether a non-empty file is zlib data. Text such as "x^2" passes zlib's header check, so the data is tried."""
    # RFC 1950: the first byte names deflate with a window of at most 32 KiB, and the first two are a multiple of 31.
    if reader.peek(1)[0] & 0x8F != 8:
        return False
    header = reader.peek(2)
    if len(header) < 2 or int.from_bytes(header) % 31 != 0:
        return False
    trial = zlib.decompressobj()
    tried = 0
    try:
        while tried < _ZLIB_TRIAL_BYTES and not trial.eof:
            if not reader.fill(tried + 1):
                return header in _USUAL_ZLIB_HEADERS  # It is either truncated zlib data or a short text.
            piece = reader.peek(min(reader.buffered, _ZLIB_TRIAL_BYTES))[tried:]
            trial.decompress(piece)
            tried += len(piece)
    except zlib.error:
        return False
    return trial.eof or not _TEXT.match(reader.peek(tried))


class MemberStart(NamedTuple):
    """Where a gzip member, a zstd frame or the like begins. Immutable."""

    input_offset: int  # In the file.
    output_offset: int  # After decompression.


_FILE_START = MemberStart(0, 0)


class _DecompressorError(Exception):
    """Wraps a decompressor's error. bz2 raises `OSError`, which could not be told from a failed read otherwise."""


class DecompressedSource:
    """A `ByteSource` with the contents of all the members of a compressed file. One thread at a time uses it.

    Offsets count decompressed bytes. A truncated or damaged file gives the bytes before the damage, and then raises
    `DataError`. If the file can be read twice, those bytes are the same however the reads were sized, which a saved
    state relies on.

    It drives the libraries' incremental decompressors, because their file objects do not keep those guarantees:

    - `BZ2File` and `LZMAFile` silently drop the rest of the file at a later member that has a damaged start, or that
      follows zero padding. `ZstdFile` refuses the padding.
    - All of them lose the output of the call that meets the damage, so the last records vary with the size of reads.
    - `GzipFile` fails if a slow stream gives it less than it asked for, `LZMAFile` has no memory limit, and zlib has
      no file object.

    A large gzip or zlib file is read by an `Inflater` for each member, until one refuses. zlib then takes over.
    """

    def __init__(
        self, compressed: ByteReader, compression: str, first: MemberStart = _FILE_START, *, is_checked: bool = False
    ) -> None:
        """It gives nothing before the member `first`. `is_checked` says that the caller has checksums of the output."""
        self.compression = compression
        self.compressed = compressed
        self.on_member: Callable[[MemberStart], object] | None = None  # It may hear of a member more than once.
        self._first = first
        self._is_checked = is_checked
        # Where the next read begins. Output before it is decompressed and dropped.
        self._read_offset = first.output_offset
        self._may_inflate = can_inflate(compressed, compression)
        self._rewind()

    def size(self) -> None:
        return None

    def seek(self, offset: int) -> None:
        self._read_offset = offset
        if offset < self._produced:
            self._rewind()

    def read(self, count: int) -> bytes:
        try:
            return self._read(count)
        except Refused:
            self._may_inflate = False
        # What the member has given so far is now before `_read_offset`, and so is dropped.
        self.compressed.seek(self._member_input_offset)
        self._produced = self._member_output_offset
        self._begin_member()
        return self._read(count)

    def close(self) -> None:
        self.compressed.raw.close()

    def _read(self, count: int) -> bytes:
        while self._produced < self._read_offset:
            if not self._next(min(self._read_offset - self._produced, _OUTPUT_BYTES)):
                return b""
        data = self._next(min(count, _MAX_READ_BYTES))
        self._read_offset = self._produced
        return data

    def _rewind(self) -> None:
        self.compressed.seek(self._first.input_offset)
        self._produced = self._first.output_offset  # The offset after the output so far.
        self._error: DataError | None = None  # Once damage is found, this is raised after the recovered output.
        self._recovered = b""
        self._begin_member()

    def _begin_member(self) -> None:
        if self.on_member is not None:
            self.on_member(MemberStart(self.compressed.offset, self._produced))
        if self._may_inflate:
            self._inflater = Inflater(self.compressed, self.compression, holds_back=not self._is_checked)
        else:
            self._decompressor = COMPRESSIONS[self.compression].decompressor()
        self._member_input_offset: int = self.compressed.offset
        self._member_output_offset: int = self._produced
        self._valid_until = self.compressed.offset  # The input before this offset has decompressed without an error.

    def _next(self, count: int) -> bytes:
        """The next 1 to `count` bytes of output. Empty at the end."""
        if self._error is None:
            try:
                data = self._inflate(count) if self._may_inflate else self._decompress(min(count, _OUTPUT_BYTES))
            except _DecompressorError as error:
                self._recovered = self._recover_lost_output()
                self._error = self.compressed.data_error(self._describe(error))
            else:
                self._produced += len(data)
                return data
        if not self._recovered:
            raise self._error
        data = self._recovered[:count]
        self._recovered = self._recovered[count:]
        self._produced += len(data)
        return data

    def _inflate(self, count: int) -> bytes:
        """Read the inflater of member after member, until one gives output or the file ends. Raises `Refused`."""
        while True:
            data = self._inflater.read(count)
            if data or not self._find_next_member():
                return data

    def _decompress(self, count: int) -> bytes:
        """Feed the decompressor, member after member, until it gives output or the file ends."""
        compressed = self.compressed
        while True:
            compressed.cancel_token.check()
            if self._decompressor.eof and not self._find_next_member():
                return b""
            piece = b""
            input_ended = False
            if self._decompressor.needs_input:
                self._valid_until = compressed.offset
                input_ended = not compressed.fill(1)
                piece = compressed.take(min(compressed.buffered, _INPUT_BYTES))
            if data := self._feed(piece, count):
                return data
            if input_ended and not self._decompressor.eof:
                if compressed.offset == 0:  # An empty file has no members, which is not an error.
                    return b""
                raise compressed.data_error(f"the {self.compression} data is truncated; fetch or write the file again")

    def _feed(self, piece: bytes, count: int) -> bytes:
        """Call the decompressor once. Input beyond the end of the member goes back to the reader."""
        try:
            data = self._decompressor.decompress(piece, count)
        except Exception as error:
            raise _DecompressorError(error) from None
        if self._decompressor.eof:
            self.compressed.skip(-len(self._decompressor.unused_data))
        return data

    def _find_next_member(self) -> bool:
        """Begin the next member, past the zeros that may pad a file to whole blocks. Returns False if there is none."""
        compressed = self.compressed
        while compressed.peek(1) == b"\0":
            head = compressed.peek(min(compressed.buffered, _PADDING_STEP_BYTES))
            compressed.skip(len(head) - len(head.lstrip(b"\0")))
        if not compressed.fill(1):
            return False
        self._begin_member()
        return True

    def _recover_lost_output(self) -> bytes:
        """The output that the failed call of the decompressor had made before it met the damage.

        A call that raises returns nothing, and how much is lost depends on how the reads were sized. So the member is
        decompressed again, a byte at a time near the damage. The same records then precede the error on every run, and
        the input is left at the byte that the error should name.
        """
        compressed = self.compressed
        if compressed.raw.size() is None:  # A pipe or a live stream cannot be read twice.
            return b""
        failed_at = compressed.offset
        compressed.seek(self._member_input_offset)
        self._decompressor = COMPRESSIONS[self.compression].decompressor()
        to_drop = self._produced - self._member_output_offset  # This much output has been returned already.
        recovered = bytearray()
        with contextlib.suppress(_DecompressorError):
            while not self._decompressor.eof and len(recovered) <= _OUTPUT_BYTES:
                compressed.cancel_token.check()
                # Both step sizes fall to one byte where the part that is known to be valid ends.
                output_step = max(1, min(to_drop, _OUTPUT_BYTES))
                # Output is drained before more is fed, because a decompressor may ask for input while it holds some.
                data = self._feed(b"", output_step)
                if not data and not self._decompressor.eof:
                    if compressed.offset >= failed_at:
                        break
                    input_step = max(1, min(self._valid_until - compressed.offset, _INPUT_BYTES))
                    piece = compressed.take(input_step)
                    if not piece:
                        break
                    data = self._feed(piece, output_step)
                if to_drop > 0:
                    to_drop -= len(data)
                else:
                    recovered += data
        return bytes(recovered)

    def _describe(self, error: _DecompressorError) -> str:
        # The libraries have no error class for a window that exceeds their limit, so the message has to tell.
        if isinstance(error.args[0], MemoryError) or re.search("(?i)memory|allocation", str(error)):
            return (
                f"the {self.compression} data asks for more memory than there is, or than is allowed: 2 GiB for zstd "
                f"and 1 GiB for xz ({error}); if it is not damaged, compress it again with a shorter window"
            )
        return (
            f"the {self.compression} data is damaged at or before this byte ({error}); "
            "replace the file, or pass compression=None if it is not compressed"
        )
