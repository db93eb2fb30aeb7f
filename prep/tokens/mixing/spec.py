"""What a mix takes from its inputs, checked against what they hold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from prep.core.errors import InputError, SettingsError
from prep.tokens.artifact import TokenArtifact

WhenEmpty = Literal["go on", "stop", "fail"]
"""What a blend does when an input ends."""


class Epochs(NamedTuple):
    """How often an input is read."""

    whole: float = 1
    """A whole number, or infinity."""
    rest: int = 0
    """After those, the documents that start within so many tokens."""


@dataclass(frozen=True)
class MixSpec:
    inputs: Sequence[TokenArtifact]
    weights: Sequence[float] = ()
    """If empty, each input is weighted by its size."""
    tokens: int | None = None
    val_tokens: int | None = None
    repeat: bool = False
    dedup: bool = False
    seed: int | None = None
    """None keeps the order."""
    sample_seed: int | None = None
    """None takes each input from its start."""
    skip: Sequence[int] = ()
    """Train tokens to leave out: of the blend, or of each input."""
    val_each: bool = False
    epochs: Sequence[float] = ()

    @classmethod
    def from_keys(cls, inputs: Sequence[TokenArtifact], keys: Mapping[str, Any]) -> "MixSpec":
        """Make the spec from the task's settings, or from a manifest's."""
        epochs = keys.get("epochs", ())
        return cls(
            inputs,
            keys["weights"],
            keys["tokens"],
            keys["val_tokens"],
            keys["repeat"],
            keys["dedup"],
            keys["seed"] if keys["shuffle"] else None,
            keys["seed"] if keys["sample"] == "random" else None,
            keys["skip_tokens"],
            keys["val"] == "each",
            list(epochs) * (len(inputs) if len(epochs) == 1 else 1),
        )

    def __post_init__(self) -> None:
        if self.weights and self.epochs:
            raise SettingsError("Give weights or epochs, not both: epochs sets the shares too.")
        for name, values in ("weights", self.weights), ("epochs", self.epochs):
            if values and len(values) != len(self.inputs):
                raise SettingsError(f"There are {len(self.inputs)} inputs but {len(values)} {name}.")
            if values and not any(values):
                raise SettingsError(f"At least one of the {name} must be above 0.")
        if len(self.skip) not in (0, 1, len(self.inputs)):
            raise SettingsError(
                f"skip_tokens takes one count, or one for each of the {len(self.inputs)} inputs."
            )
        self._check_tokenizers()
        for artifact, share, skipped in zip(self.inputs, self.shares, self.skipped, strict=True):
            held, needed = artifact.tokens("train"), round(share * (self.tokens or 0))
            after = f", after the {round(skipped):,} of skip_tokens" if skipped else ""
            if needed and needed + round(skipped) > held and not (self.repeat or self.epochs):
                raise InputError(
                    f"{artifact.manifest.store} is too small for its share: it has {held:,} train tokens, and "
                    f"{share:.1%} of {self.tokens:,} is {needed:,}{after}.\n"
                    "Lower tokens or its weight, or pass repeat=true."
                )
        if self.epochs and (self.tokens or 0) > (given := round(sum(self.sizes) - sum(self.skip))):
            raise InputError(f"These epochs give {max(0, given):,} train tokens.\n{self.remedy}")
        if self.train_tokens <= 0:
            sizes = ", ".join(f"{each.tokens('train'):,}" for each in self.inputs)
            raise InputError(f"skip_tokens leaves nothing to take: the inputs have {sizes} train tokens.")

    @property
    def repeats(self) -> bool:
        """Tell whether an input that runs out is read again, which needs a budget to end at."""
        return self.repeat and bool(self.tokens) and not self.epochs

    @property
    def remedy(self) -> str:
        """Say what to do if the inputs give too few tokens."""
        return "Lower tokens, or raise epochs." if self.epochs else "Lower tokens, or pass repeat=true."

    @property
    def when_empty(self) -> WhenEmpty:
        return (
            "fail" if self.repeats or (self.weights and self.tokens) else "stop" if self.weights else "go on"
        )

    @property
    def epochs_of_each(self) -> list[Epochs]:
        if not self.epochs:
            return [Epochs(math.inf if self.repeats else 1)] * len(self.inputs)
        return [
            Epochs(int(count), max(round(count % 1 * artifact.tokens("train")), count % 1 > 0))
            for artifact, count in zip(self.inputs, self.epochs, strict=True)
        ]

    @property
    def sizes(self) -> list[float]:
        """Return the train tokens of each input, times its `epochs`."""
        counts = self.epochs or [1] * len(self.inputs)
        return [each.tokens("train") * count for each, count in zip(self.inputs, counts, strict=True)]

    @property
    def val_weights(self) -> Sequence[float]:
        """Return the shares that a blended val keeps, or nothing if it takes all."""
        return self.sizes if self.epochs else self.weights

    @property
    def train_weights(self) -> Sequence[float]:
        if self.weights:
            return self.weights
        held = self.sizes
        if len(self.skip) < 2:
            return held
        left = [max(0, tokens - skip) for tokens, skip in zip(held, self.skip, strict=True)]
        return left if any(left) else held

    @property
    def skipped(self) -> Sequence[float]:
        """Estimate how many tokens of each input are skipped."""
        return self.skip if len(self.skip) > 1 else [share * sum(self.skip) for share in self.shares]

    @property
    def skip_of_each(self) -> Sequence[int]:
        """Return the tokens that each input skips before the blend begins."""
        return self.skip if len(self.skip) > 1 else [0] * len(self.inputs)

    @property
    def shares(self) -> list[float]:
        weights = self.train_weights
        return [weight / sum(weights) for weight in weights]

    @property
    def train_tokens(self) -> int:
        """Estimate how many train tokens will be written."""
        each = zip(self.sizes, self.shares, self.skipped, strict=True)
        return self.tokens or round(min((size - skipped) / share for size, share, skipped in each if share))

    def spilled_bytes(self, width: int) -> int:
        """Estimate the disk space that a mix of ids of this width needs besides its output."""
        size = 0.0
        for artifact, share, skipped in zip(self.inputs, self.shares, self.skipped, strict=True):
            held, taken = artifact.tokens("train"), share * self.train_tokens
            read, documents_per_token = (
                min(held, taken + skipped),
                artifact.stats["train"]["documents"] / held,
            )
            sorted_tokens = taken * (self.seed is not None) + read * (self.sample_seed is not None)
            size += (
                sorted_tokens * (width + 16 * documents_per_token)
                + self.dedup * 64 * read * documents_per_token
            )
        return round(size)

    @property
    def single_document(self) -> bool:
        """Tell whether the mix only converts or cuts a source that is one document."""
        return (
            len(self.inputs) == 1
            and not (self.repeat or self.epochs)
            and self.inputs[0].stats["lone_document"]
        )

    def _check_tokenizers(self) -> None:
        def described(artifact: TokenArtifact) -> str:
            each = artifact.vocabulary
            return f"{artifact.manifest.store} has {each.name} ({each.version[:8]}, EOT {each.eot}, BOS {each.bos})"

        first = self.inputs[0]
        for artifact in self.inputs:
            ours, theirs = first.vocabulary, artifact.vocabulary
            if (ours.version, ours.eot, ours.bos) != (theirs.version, theirs.eot, theirs.bos):
                raise InputError(
                    f"The inputs have different tokenizers: {described(first)}, but {described(artifact)}."
                )
            if strays := artifact.stats["stray_eots"]:
                raise InputError(
                    f"The texts of {artifact.manifest.store} hold its delimiter {strays:,} times, so its documents "
                    "cannot be told apart.\nTokenize it with a tokenizer.eos that no text encodes to."
                )
