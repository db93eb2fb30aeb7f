"""Opens a finished token artifact and reads its documents, in any format."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from prep.core.errors import InputError, not_found
from prep.core.names import printable
from prep.core.secrets import redact
from prep.engine.manifest import SUFFIX, Manifest, intact
from prep.stores.files import Input
from prep.tokens.formats import FORMATS
from prep.tokens.stats import TokenizerRecord, TokenStats, split_stats, token_stats

if TYPE_CHECKING:
    from prep.core.arrays import Array
    from prep.tokens.formats.reader import SplitFiles

NAME = "tokens"
"""The name of every token artifact, so a folder holds at most one."""


@dataclass(frozen=True)
class TokenArtifact:
    manifest: Manifest

    @classmethod
    def open(cls, location: str) -> TokenArtifact:
        """Open an artifact from its folder, its manifest or one of its files, and check its files."""
        if "://" in location:
            raise InputError(
                f"mix reads local files. Copy {printable(redact(location))} to a folder, with its manifest."
            )
        path = Path(location)
        if not path.exists():
            raise not_found(path)
        found = (
            path
            if path.name.endswith(SUFFIX)
            else (path if path.is_dir() else path.parent) / f"{NAME}{SUFFIX}"
        )
        if not found.exists():
            state = (
                "is unfinished: run its job again" if (found.parent / ".prep").exists() else "has no manifest"
            )
            raise InputError(
                f"{found.parent} {state}. mix reads what task=tokenize or task=mix has finished."
            )
        artifact = cls(Manifest.read(found))
        if "tokenizer" not in artifact.manifest.stats:
            raise InputError(f"{found} is from task={artifact.manifest.task}, and holds no tokens.")
        artifact.check()
        return artifact

    def check(self) -> None:
        if intact(self.manifest) is None:
            raise InputError(
                f"Files in {self.manifest.folder} are damaged or missing. Run its job again to rebuild them."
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
        from prep.tokens.formats.reader import SplitFiles

        return SplitFiles(self.manifest.files, split, self.stats["dtype"], self.manifest.folder.joinpath)

    def read(self, files: SplitFiles, start: int, stop: int) -> Array:
        """Read a range of a split's ids as if the EOT came after each document, whatever the format."""
        import numpy as np

        shift = int(FORMATS[self.stats["format"]].packed)
        ids = files.read(start + shift, stop + shift)
        # A packed format has no EOT after the last document.
        return np.append(ids, ids.dtype.type(self.vocabulary.eot)) if len(ids) < stop - start else ids
