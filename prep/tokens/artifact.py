"""Opens a finished token artifact, reads its ids in any format, and samples them for the stats.

numpy is imported inside functions, because planning a job opens artifacts.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prep.core.errors import InputError, not_found
from prep.engine.manifest import SUFFIX, FileEntry, Manifest, intact
from prep.stores.files import Input
from prep.stores.paths import AnyPath, UrlPath, file_at, location_of, path_at
from prep.tokens.formats import FORMATS
from prep.tokens.stats import (
    CommonTokens,
    DocumentSample,
    TokenizerRecord,
    TokenStats,
    split_stats,
    token_stats,
)

if TYPE_CHECKING:
    from prep.core.arrays import Array

NAME = "tokens"
"""The name of every token artifact, so a folder holds at most one."""


@dataclass(frozen=True)
class TokenArtifact:
    manifest: Manifest

    @classmethod
    def open(cls, location: str) -> TokenArtifact:
        """Open an artifact from its folder, its manifest or one of its files, and check its files."""
        if not (path := path_at(location)).exists():
            raise not_found(str(path))
        found = (
            path
            if path.name.endswith(SUFFIX)
            else (path if path.is_dir() else path.parent) / f"{NAME}{SUFFIX}"
        )
        if not found.exists():
            raise InputError(
                f"{found.parent} {_content_of(found.parent)}. mix reads what task=tokenize or task=mix has finished."
            )
        artifact = cls(Manifest.read(location_of(found)))
        if "tokenizer" not in artifact.manifest.stats:
            raise InputError(f"{found} is from task={artifact.manifest.task}, and holds no tokens.")
        artifact.check()
        return artifact

    def check(self) -> None:
        if intact(self.manifest) is None:
            raise InputError(
                f"Files in {self.manifest.store} are damaged or missing. Run its job again to rebuild them."
            )

    @property
    def stats(self) -> TokenStats:
        return token_stats(self.manifest)

    @property
    def input(self) -> Input:
        return self.manifest.as_input()

    @property
    def vocabulary(self) -> TokenizerRecord:
        return TokenizerRecord.from_stats(self.stats)

    def tokens(self, split: str) -> int:
        return split_stats(self.stats, split)["tokens"]

    def files(self, split: str) -> SplitFiles:
        folder = path_at(self.manifest.store.location)
        return SplitFiles(self.manifest.files, split, self.stats["dtype"], lambda name: folder / name)

    def read(self, files: SplitFiles, start: int, stop: int) -> Array:
        """Read a range of a split's ids as if the EOT came after each document, whatever the format."""
        import numpy as np

        shift = int(FORMATS[self.stats["format"]].packed)
        ids = files.read(start + shift, stop + shift)
        # A packed format has no EOT after the last document.
        return np.append(ids, ids.dtype.type(self.vocabulary.eot)) if len(ids) < stop - start else ids


def _content_of(folder: AnyPath) -> str:
    """Say what a folder without finished tokens holds."""
    if (folder / ".prep" / NAME).exists():
        return "is unfinished: run its job again"
    others = sorted(location_of(each) for each in folder.iterdir() if each.name.endswith(SUFFIX))
    if tasks := [Manifest.read(each).task for each in others[:1]]:
        return f"is from task={tasks[0]}" + ", which blends chats itself, by `sources`" * (tasks[0] == "sft")
    return "has no manifest"


Decode = Callable[[Sequence[int]], str]

_WINDOWS, _WINDOW = 128, 1 << 14
_FIRST_DOCUMENTS, _SHOWN_TOKENS, _HEAD = 3, 200, 1 << 18


class SplitFiles:
    """One split's ids, across its shards."""

    def __init__(
        self,
        files: Sequence[FileEntry],
        split: str,
        dtype: Any,
        path_of: Callable[[str], AnyPath],
        read_range: Callable[[str, int, int], bytes] | None = None,
    ) -> None:
        """`read_range` gives a file's bytes by name, start and length, where they are not yet under that name."""
        import numpy as np

        self.dtype, self._path_of, self._read_range = np.dtype(dtype), path_of, read_range
        self._remote = functools.cache(file_at)
        held = [
            (entry.path, entry.info)
            for entry in files
            if entry.info and "tokens" in entry.info and entry.info["split"] == split
        ]
        self._shards = [(name, info["offset"]) for name, info in held]
        self._starts = list(itertools.accumulate((info["tokens"] for _, info in held), initial=0))
        self.tokens: int = self._starts[-1]

    def locate(self, offset: int) -> tuple[AnyPath, int]:
        """Return the shard that holds a token offset, and the offset within that shard."""
        shard = bisect.bisect_right(self._starts, offset) - 1
        return self._path_of(self._shards[shard][0]), offset - self._starts[shard]

    def start_of(self, shard: AnyPath) -> int | None:
        """Return the token offset at which a shard starts, or None if it is not one of this split's."""
        shards = zip(self._shards, self._starts, strict=False)
        return next((start for (name, _), start in shards if self._path_of(name) == shard), None)

    def read(self, start: int, stop: int) -> Array:
        import numpy as np

        parts, stop = [np.empty(0, self.dtype)], min(stop, self.tokens)
        while start < stop:
            shard = bisect.bisect_right(self._starts, start) - 1
            name, offset = self._shards[shard]
            count = min(stop, self._starts[shard + 1]) - start
            offset += (start - self._starts[shard]) * self.dtype.itemsize
            size = count * self.dtype.itemsize
            if self._read_range:
                parts.append(np.frombuffer(self._read_range(name, offset, size), self.dtype))
            elif isinstance(path := self._path_of(name), UrlPath):
                parts.append(np.frombuffer(bytearray(self._remote(path).read(offset, size)), self.dtype))
            else:
                parts.append(np.fromfile(path, self.dtype, count, offset=offset))
            start += count
        return parts[1] if len(parts) == 2 else np.concatenate(parts)


def most_common_tokens(files: SplitFiles, decode: Decode, unk: int | None, count: int = 20) -> CommonTokens:
    """Count tokens on evenly spaced windows, since counting all of them costs as much as encoding."""
    import numpy as np

    step = max(_WINDOW, -(-files.tokens // _WINDOWS))
    ids = np.concatenate([files.read(at, at + _WINDOW) for at in range(0, files.tokens, step)])
    counts = np.bincount(ids)
    top = [token for token in np.argsort(-counts, kind="stable")[:count].tolist() if counts[token]]
    found: CommonTokens = {
        "counted": len(ids),
        "tokens": [{"id": token, "text": decode([token]), "count": int(counts[token])} for token in top],
    }
    if unk is not None:
        found["unknown"] = int(np.count_nonzero(ids == unk))
    return found


def first_documents(files: SplitFiles, decode: Decode, eot: int) -> list[DocumentSample]:
    head = files.read(0, _HEAD)
    bounds = [-1, *(head == eot).nonzero()[0][: 2 * _FIRST_DOCUMENTS + 1].tolist(), len(head)]
    documents = [head[start + 1 : end] for start, end in itertools.pairwise(bounds) if end > start + 1]
    return [
        {"text": decode(ids[:_SHOWN_TOKENS].tolist()), "whole": len(ids) <= _SHOWN_TOKENS}
        for ids in documents[:_FIRST_DOCUMENTS]
    ]
