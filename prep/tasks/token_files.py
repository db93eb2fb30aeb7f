"""The keys that choose a token artifact's files, for the tasks that write one."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prep.core.errors import SettingsError
from prep.core.settings import Role, flag, key, one_of, positive, text
from prep.engine.plan import Target
from prep.stores.files import Input
from prep.tokens.artifact import NAME
from prep.tokens.formats import FORMATS
from prep.tokens.layout import FileLayout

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

    def file_layout(self) -> FileLayout:
        return FileLayout(self.format, self.name, self.shard_tokens)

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
