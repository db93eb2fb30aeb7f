"""One file of a dataset. Every byte that a reader sees comes through `SourceFile.open` or `.read`."""

from dataclasses import dataclass
from typing import BinaryIO

from prep.core.inputs import Input

FORMATS = {
    "parquet": "parquet", "pq": "parquet", "parq": "parquet",
    "arrow": "arrow", "arrows": "arrow", "feather": "arrow", "ipc": "arrow",
    "jsonl": "json", "ndjson": "json", "jsonlines": "json", "json": "json",
    "csv": "csv", "tsv": "tsv", "tab": "tsv",
    "txt": "text", "text": "text", "md": "text", "markdown": "text", "rst": "text",
}  # fmt: skip
COMPRESSED = frozenset({"gz", "gzip", "zst", "zstd", "bz2", "xz"})


def extensions(name: str) -> tuple[str, str]:
    """The extensions of the format and of the compression, in lower case. Either may be empty."""
    parts = name.lower().split(".")[1:]
    compression = parts.pop() if parts and parts[-1] in COMPRESSED else ""
    return parts[-1] if parts else "", compression


@dataclass(frozen=True, slots=True)
class SourceFile:
    input: Input

    @property
    def path(self) -> str:
        return self.input.path

    @property
    def size(self) -> int:
        return self.input.bytes or 0

    def open(self) -> BinaryIO:
        """A seekable handle of the caller's own."""
        return open(self.path, "rb")

    def read(self, start: int, length: int) -> bytes:
        """One ranged read, short only at the end of the file."""
        with self.open() as handle:
            handle.seek(start)
            return handle.read(max(0, min(length, self.size - start)))
