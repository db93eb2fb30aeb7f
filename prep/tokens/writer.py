"""Writes a split's documents as the files that a trainer reads."""

from prep.core.stream import Stream
from prep.tokens.documents import Documents, blocks


class SplitWriter:
    """nanoGPT's layout: bare ids, with an EOT after each document."""

    def __init__(self, stream: Stream, split: str, itemsize: int) -> None:
        self._stream, self._split, self._itemsize = stream, split, itemsize
        self._name = f"{split}.bin"

    def write(self, documents: Documents) -> None:
        for block in blocks(documents.ids):
            self._stream.file(self._name).write(block)

    def close(self) -> None:
        tokens = self._stream.file(self._name).size // self._itemsize
        self._stream.close(self._name, {"split": self._split, "tokens": tokens, "offset": 0})
