"""`task=mix`: blends, shuffles, cuts or converts finished token artifacts, without tokenizing again."""

import functools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from prep.core.errors import SettingsError
from prep.core.quantities import parse_count, show_count
from prep.core.settings import Role, flag, key, list_of, location, number, one_of, or_all, positive
from prep.engine.chaining import in_turn
from prep.engine.job import Job
from prep.engine.manifest import SUFFIX, Manifest
from prep.engine.phases import Outcome, Phase, Plan
from prep.engine.stage import Stage
from prep.migrations.tokens import VAL_IN_TRAIN, with_special_tokens
from prep.stores.paths import AnyPath, path_at
from prep.tasks.task import Task
from prep.tokens import report
from prep.tokens.artifact import TokenArtifact
from prep.tokens.layout import TokenFiles, TokenLayout
from prep.tokens.mixing.spec import MixSpec
from prep.tokens.warnings import mix_warnings

if TYPE_CHECKING:
    from prep.tokens.mixing.mix import Mix

log = logging.getLogger(__name__)


_MAPS = 400
"""Enough for a billion parts, and for listing a billion times more than was first expected."""


def _counts(value: Any) -> tuple[int, ...]:
    if isinstance(value, str) and re.search(",0[0-9]", value):
        raise SettingsError("a comma separates the counts of several inputs; write 2000 or 2k")
    counts: tuple[int, ...] = list_of(parse_count)(value)
    return counts if any(counts) else ()


@dataclass(frozen=True)
class MixSettings(TokenFiles):
    inputs: tuple[str, ...] = key((), list_of(location), "The folders or URLs of finished token artifacts.")
    weights: tuple[float, ...] = key(
        (), list_of(number), "Their shares of tokens. Without any, all is taken."
    )
    epochs: tuple[float, ...] = key(
        (), list_of(number), "How often each input is read, in place of `weights`. One number is for all."
    )
    tokens: int | None = key(None, or_all(positive), "Train tokens to write, or `all`.", Role.SELECTION)
    sample: str | None = key(
        None,
        one_of("first", "random"),
        "Take an input's `first` documents, or `random` ones. By default `random` if a part is shuffled.",
    )
    skip_tokens: tuple[int, ...] = key(
        (), _counts, "Leave out what `tokens=` this many would take. A list gives a count for each input."
    )
    val: str = key(
        "blend", one_of("blend", "each"), "One val in the shares of train (`blend`), or one for `each` input."
    )
    val_tokens: int | None = key(
        None, or_all(parse_count), "A cap on val. By default, all that the shares allow."
    )
    repeat: bool = key(False, flag, "Read an input again when it is too small for its share.")
    shuffle: bool = key(False, flag, "Shuffle whole documents across all of train.")
    seed: int = key(0, parse_count, "The seed of the shuffle and of a random sample.")
    dedup: bool = key(False, flag, "Drop exact repeats.")

    def file_layout(self) -> TokenLayout:
        names = [folder.name for folder in self.folders()] if self.val == "each" else []
        if len({name.casefold() for name in names}) < len(names):
            raise SettingsError(
                f"val=each names each val after its input's folder, and these repeat: {', '.join(names)}. "
                "Rename one, or reach it through a link of another name."
            )
        return replace(super().file_layout(), val_sets=names)

    def decided(self) -> "MixSettings":
        """Fill in `sample`. Whoever shuffles a part of the inputs expects that part to be random too."""
        takes_a_part = self.tokens or self.skip_tokens or (self.weights and len(self.inputs) > 1)
        takes_a_part = takes_a_part or any(each % 1 for each in self.epochs)
        return replace(self, sample=self.sample or ("random" if self.shuffle and takes_a_part else "first"))

    def as_in(self, made: Manifest) -> "MixSettings":
        return self.decided()

    def folders(self) -> list[AnyPath]:
        """List the inputs' folders. An input may also be named by its manifest or one of its files."""
        return [p.parent if p.is_file() or p.name.endswith(SUFFIX) else p for p in map(path_at, self.inputs)]

    def without_effect(self) -> Iterator[str]:
        yield from super().without_effect()
        if self.seed and not self.shuffle and self.sample == "first":
            yield "seed has no effect without shuffle=true or sample=random."
        if self.repeat and self.epochs:
            yield "repeat has no effect: epochs says how often each input is read."
        elif self.repeat and self.tokens is None:
            yield "repeat has no effect without a number of tokens."
        if self.weights and len(self.inputs) == 1:
            yield "weights has no effect: there is one input."
        if self.val == "each" and self.val_tokens == 0:
            yield "val=each has no effect: val_tokens=0 writes no val."


def plan(settings: MixSettings, job: Job) -> Plan:
    if not settings.inputs:
        raise SettingsError("Say what to mix, as in inputs=data/web,data/code.")
    settings = settings.decided()
    spec = MixSpec.from_keys([TokenArtifact.open(each) for each in settings.inputs], vars(settings))
    settings.check_width(spec.inputs[0].vocabulary.size)
    layout = settings.file_layout()
    settings.warn_of_unused_keys()
    if spec.single_document and (settings.shuffle or settings.sample == "random"):
        log.warning(
            "%s has no effect: the input is one document.", "shuffle" if settings.shuffle else "sample"
        )
    val_folders = {os.path.realpath(job.out / "val" / name) for name in layout.val_sets}
    if clashes := [each for each in settings.folders() if os.path.realpath(str(each)) in val_folders]:
        raise SettingsError(f"val=each would write into {clashes[0]}, which is an input. Choose another out.")
    width = 2 if layout.spec.dtype(spec.inputs[0].vocabulary.size) == "uint16" else 4
    size = spec.train_tokens * width + spec.spilled_bytes(width)

    @functools.cache
    def mix(stage: Stage) -> "Mix":
        from prep.tokens.mixing.mix import Mix

        return Mix(stage, spec, layout)

    def index(stages: Sequence[Stage]) -> Phase:
        from prep.tokens.companions import companion_phase

        return companion_phase(stages[0], layout, spec.inputs[0].vocabulary)

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        from prep.tokens.output import finished_tokens

        stats = stages[0].unit_results[mix(stages[0]).key]
        return [finished_tokens(stages[0], stats, layout, *mix(stages[0]).tokenizer)]

    def describe() -> Iterator[str]:
        for artifact, part in zip(spec.inputs, spec.shares, strict=True):
            tokens = part * spec.train_tokens
            epochs = tokens / artifact.tokens("train")
            yield f"take   {show_count(tokens)} tokens ({part:.1%}, {epochs:.2f} epochs) of {artifact.manifest.store}"

    return Plan(
        [settings.target([each.input for each in spec.inputs], size)],
        finish,
        describe=describe,
        phases=[
            *in_turn(lambda stage: mix(stage).maps(), _MAPS),
            lambda stages: mix(stages[0]).writing(),
            *[index] * bool(layout.spec.companions),
        ],
    )


def label(settings: MixSettings) -> str:
    names = "-".join(os.path.basename(each)[:16] for each in settings.inputs[:3])
    return f"{names}-{show_count(settings.tokens) if settings.tokens else 'all'}"


TASK = Task(
    name="mix",
    about="Blend, shuffle, cut or convert finished token files.",
    example="inputs=data/web,data/code weights=0.7,0.3 tokens=1M shuffle=true",
    settings=MixSettings,
    label=label,
    plan=plan,
    figures=report.figures,
    headlines=report.headlines,
    sections=report.sections,
    accept=lambda settings, manifest: settings.check_width(manifest.stats["tokenizer"]["size"]),
    warnings=lambda manifest: mix_warnings(with_special_tokens(manifest)),
    corrections=(VAL_IN_TRAIN,),
)
