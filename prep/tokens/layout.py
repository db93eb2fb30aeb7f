"""The names of a token artifact's files, from its format and settings."""

import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prep.core.errors import SettingsError
from prep.tokens.formats import FORMATS, TokenFormat

SPLITS = ("val", "train")
"""In the order in which their files are published."""


@dataclass(frozen=True)
class FileLayout:
    format: str = "nanogpt"
    name: str = "data"
    shard_tokens: int | None = None
    val_sets: Sequence[str] = ()
    """The names of several validation sets. Each is written to `val/<name>/` as one would be to `out`."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,99}", self.name):
            raise SettingsError(f"name={self.name} goes into file names: use letters, digits and _ . - only.")
        self.spec.check_settings(self.name, self.shard_tokens)

    @property
    def spec(self) -> TokenFormat:
        return FORMATS[self.format]

    @property
    def limit(self) -> int | None:
        """Return the tokens per shard, or None if the format has one file per split."""
        return self.spec.shard_tokens and (self.shard_tokens or self.spec.shard_tokens)

    @property
    def parts(self) -> list[str]:
        """List the sequences of shards, in the order of publication: `val` or each `val/<name>`, then `train`."""
        return [*([f"val/{name}" for name in self.val_sets] or ["val"]), "train"]

    def shard(self, part: str, number: int) -> str:
        return _folder(part) + self.spec.shard.format(name=self.name, split=split_of(part), number=number)

    def companions(self, shard: str) -> list[str]:
        return [shard.rpartition(".")[0] + each.suffix for each in self.spec.companions]

    def claims(self) -> tuple[list[str], list[str]]:
        """Return the file names known in advance, and globs for all that the trainer would load as shards."""
        pattern = re.sub(r"\{number:\w+\}", "*", self.spec.shard)
        folders = [glob.escape(_folder(part)) if self.limit else _folder(part) for part in self.parts]
        shards = [
            folder + pattern.format(name=self.name, split=split_of(part))
            for folder, part in zip(folders, self.parts, strict=True)
        ]
        names = [name for shard in shards for name in (*self.companions(shard), shard)]
        return ([], names) if self.limit else (names, [])

    def without_effect(self) -> Iterator[str]:
        """Yield a warning for each key that this format does not use."""
        if self.shard_tokens and not self.limit:
            yield f"shard_tokens has no effect: {self.format} reads one file per split."
        if self.name != FileLayout.name and "{name}" not in self.spec.shard:
            yield f"name={self.name} has no effect: the file names of {self.format} are fixed."


def split_of(part: str) -> str:
    return part.partition("/")[0]


def _folder(part: str) -> str:
    return f"{part}/" if "/" in part else ""
