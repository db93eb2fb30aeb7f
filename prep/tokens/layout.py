"""The names of a token artifact's files, from its format and settings."""

import glob
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prep.core.errors import SettingsError
from prep.core.settings import Role, flag, key, one_of, positive, text
from prep.engine.job import Target
from prep.stores.files import Input
from prep.tokens.artifact import NAME
from prep.tokens.formats import FORMATS, TokenFormat

SPLITS = ("val", "train")
"""In the order in which their files are published."""


@dataclass(frozen=True)
class TokenLayout:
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
        if self.name != TokenLayout.name and "{name}" not in self.spec.shard:
            yield f"name={self.name} has no effect: the file names of {self.format} are fixed."


def split_of(part: str) -> str:
    return part.partition("/")[0]


def _folder(part: str) -> str:
    return f"{part}/" if "/" in part else ""


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenFiles:
    format: str = key("nanogpt", one_of(*FORMATS), "The trainer whose files are written.")
    shard_tokens: int | None = key(
        None, positive, "Tokens per shard. By default 100M for llmc and npy, else 1B."
    )
    name: str = key("data", text, "The <name> in the shards of llmc, npy and datatrove.")
    hash: str = key(
        "sha256", one_of("sha256", "blocks"), "The manifest's hash of a file. `blocks` runs on all workers."
    )
    allow_32bit: bool = key(
        False, flag, "Accept 32-bit ids in nanogpt or llmc files, whose usual readers take 16.", Role.FREE
    )

    def __post_init__(self) -> None:
        self.file_layout()

    def file_layout(self) -> TokenLayout:
        return TokenLayout(self.format, self.name, self.shard_tokens)

    def check_width(self, vocabulary: int) -> None:
        """Raise if the format's usual reader would misread the ids of a vocabulary of this size."""
        spec = FORMATS[self.format]
        if spec.wide_needs and spec.dtype(vocabulary) != "uint16" and not self.allow_32bit:
            others = ", ".join(name for name, each in FORMATS.items() if not each.wide_needs)
            raise SettingsError(
                f"A vocabulary of {vocabulary:,} needs 32-bit ids. With format={self.format}, {spec.wide_needs}.\n"
                f"Pass allow_32bit=true if your reader takes them, or choose another format: {others}."
            )

    def without_effect(self) -> Iterator[str]:
        """Yield a warning for each key that is set and has no effect."""
        return self.file_layout().without_effect()

    def warn_of_unused_keys(self) -> None:
        for warning in self.without_effect():
            log.warning("%s", warning)

    def target(self, inputs: Sequence[Input], size: int | None, tracks_inputs: bool = False) -> Target:
        return Target(
            NAME,
            self,
            inputs,
            *self.file_layout().claims(),
            size=size,
            tracks_inputs=tracks_inputs,
            hashes_blocks=self.hash == "blocks",
        )
