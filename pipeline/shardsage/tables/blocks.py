"""A text file in blocks of whole rows, so that memory is bounded and many tasks can share one file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise

import pyarrow as pa

from shardsage import storage
from shardsage.errors import JobError

HEAD_BYTES = 1 << 20
BLOCK_BYTES = 16 << 20
_SEARCHED_BYTES = 1 << 18  # for the start of a row
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
_USUAL_COMPRESSION = 4


@dataclass(frozen=True)
class Span:
    """Some bytes of a file."""

    url: str
    encoding: str
    start: int
    stop: int
    row: bytes = b""  # a pattern for what follows the end of a row, and seldom a line break within quotes

    @property
    def codec(self) -> str | None:
        return _CODECS.get(self.url.lower().rpartition(".")[2])

    @property
    def size(self) -> int:
        """Decompressed, roughly."""
        return (self.stop - self.start) * (_USUAL_COMPRESSION if self.codec else 1)

    @contextmanager
    def opened(self) -> Iterator[pa.NativeFile]:
        """As UTF-8. What fails to parse it becomes a message."""
        try:
            with storage.reading(self.url) as raw:
                file: pa.NativeFile = raw if storage.is_local(self.url) else pa.PythonFile(raw, "r")
                stream = pa.input_stream(
                    file.get_stream(self.start, self.stop - self.start), self.codec, HEAD_BYTES
                )
                yield pa.transcoding_input_stream(stream, self.encoding, "utf-8")
        except UnicodeError:
            advice = "Save it as CSV in UTF-8, or set the table's encoding, such as cp1252 or utf-16"
            raise JobError(f"{self.url} is neither Parquet nor {self.encoding} text. {advice}.") from None
        except (ValueError, OSError) as error:
            if getattr(error, "errno", None):  # the storage failed, not the file
                raise
            raise JobError(f"{self.url} cannot be read as a table: {error!s:.300}") from None

    def blocks(self, stream: pa.NativeFile, *, brief: bool = False) -> Iterator[bytes]:
        """With plain line ends, and without the byte-order marks that joined files leave."""
        rest, size = b"", HEAD_BYTES if brief else BLOCK_BYTES
        while block := rest + (more := stream.read(max(size, len(rest)))):
            cut = (
                self._row_start(block, len(block) - max(_SEARCHED_BYTES, len(block) // 8))
                if len(more) >= size
                else len(block)
            )
            block, rest = block[:cut], block[cut:]
            if not block.isascii():
                block = block.decode().replace("\ufeff", "").encode()
            if block:
                yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block

    def cut(self, size: int) -> list["Span"]:
        """Into spans of about `size` bytes. Were a cut within quotes, the span before it would be refused."""
        if self.codec or "\n".encode(self.encoding) != b"\n":
            return [self]
        places = range(self.start + size, self.stop - size // 4, size)
        searched = ((at, storage.read_bytes(self.url, at, at + _SEARCHED_BYTES)) for at in places)
        cuts = sorted({at + found for at, data in searched if (found := self._row_start(data, 0))})
        return [replace(self, start=a, stop=b) for a, b in pairwise([self.start, *cuts, self.stop])]

    def _row_start(self, data: bytes, after: int) -> int:
        """Zero if there is none."""
        found = re.compile(rb"\n(?=%b)" % self.row).search(data, max(after, 0))
        return found.end() if found else 0


def rows_with(delimiter: str, width: int, quote: str) -> bytes:
    """A pattern for two whole rows."""
    mark, quote = r"[ \t]+" if delimiter == " " else f"(?:{re.escape(delimiter)})", re.escape(quote or "\0")
    cell = rf"(?:(?!{mark})[^{quote}\n]|{quote}(?:\\.|[^{quote}])*+{quote})*+"
    return rf"(?: *{cell}(?:(?>{mark}){cell}){{{width - 1}}}(?>{mark})*\r?\n){{2}}".encode()
