"""`task=sft`: turns chats into the token ids and labels that a trainer fine-tunes on."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prep.chat import report
from prep.chat.model import chat_model, model_json, why_samples_meet
from prep.chat.trainers import TEMPLATE, TRAINERS
from prep.core.errors import SettingsError
from prep.core.quantities import parse_count
from prep.core.settings import Role, flag, key, location, location_or_hub, one_of, positive
from prep.core.untrusted import printable
from prep.engine.claim import pinned_commits
from prep.engine.job import Job, Target
from prep.engine.manifest import Manifest
from prep.engine.phases import Outcome, Plan
from prep.engine.stage import Stage
from prep.inspection.format import Inspection
from prep.inspection.rows import MASKED_SAMPLES
from prep.migrations.chats import SFT_CORRECTIONS, lost_tokens
from prep.migrations.datasets import SOURCE_CORRECTIONS
from prep.tasks.task import Task
from prep.text.dataset import on_error_key
from prep.text.named_sources import SOURCES_HELP, DatasetOrSources, Sources, sources_parser
from prep.text.report import refuse_skipped_rows

if TYPE_CHECKING:
    from prep.chat.writing import ShardWriter

log = logging.getLogger(__name__)

DEFAULT_LENGTH = 4096


@dataclass(frozen=True)
class SftSettings(DatasetOrSources):
    sources: Sources | None = key(
        None,
        sources_parser(weighted=True),
        f"{SOURCES_HELP} sources.NAME.weight sets its share of the tokens.",
    )
    model: str | None = key(
        None,
        location_or_hub,
        "The model to fine-tune, for its tokenizer and chat template: a hub id or a folder.",
    )
    max_length: int | None = key(
        None,
        positive,
        f"The most tokens in a sample, and in a packed row. "
        f"By default {DEFAULT_LENGTH}, if that keeps 99% of the trained tokens.",
    )
    trainer: str = key("trl", one_of(*TRAINERS), "Whose layout to write. LLaMA-Factory reads `axolotl`.")
    pack: bool = key(False, flag, "Pack whole samples into rows of up to max_length tokens.")
    train_on: str = key(
        "assistant",
        one_of("assistant", "last", "all"),
        "What is in the loss: every `assistant` turn, the `last` one, or `all` tokens.",
    )
    too_long: str | None = key(
        None, one_of("drop", "cut"), "`drop` a sample over max_length (the default), or `cut` off its end."
    )
    val_samples: int = key(0, parse_count, "Hold out this many chats as val.")
    seed: int = key(0, parse_count, "Chooses the chats of val, and those that a `weight` leaves.")
    chat_template: str | None = key(
        None, location, "A Jinja file to use in place of the model's template. It is saved with the data."
    )
    on_error: str = on_error_key()
    trust_remote_code: bool = key(False, flag, "Let the model's repository run its own code.", Role.FREE)

    @property
    def may_lose_tokens(self) -> bool:
        return self.max_length is not None or self.too_long is not None

    def as_in(self, made: Manifest | None = None) -> "SftSettings":
        """Fill in the defaults, so that naming one is the same request."""
        return replace(self, max_length=self.max_length or DEFAULT_LENGTH, too_long=self.too_long or "drop")


def plan(given: SftSettings, job: Job) -> Plan:
    settings, max_length = given.as_in(), given.max_length or DEFAULT_LENGTH
    trainer = TRAINERS[settings.trainer]
    if not settings.model:
        raise SettingsError("Say which model to fine-tune, as in model=HuggingFaceTB/SmolLM2-135M-Instruct.")
    if settings.pack and trainer.own_packing:
        raise SettingsError(
            f"trainer={settings.trainer} cannot keep the samples of a packed row apart, but it packs by itself. "
            f"Leave out pack=true, and {trainer.own_packing}."
        )
    weights = {name: keys.get("weight") for name, keys in (settings.sources or {}).items()}
    if settings.seed and not (settings.val_samples or any(weights.values())):
        log.warning("seed has no effect without val_samples or weights.")
    pins = pinned_commits(job.out)
    source = settings.find_files(job, pins)
    model = chat_model(settings.model, settings.chat_template, pins)

    @functools.cache
    def config() -> dict[str, Any]:
        return model_json(model.files, "config.json")

    if settings.pack and config() and (why := why_samples_meet(config())):
        raise SettingsError(
            f"The samples of a packed row may see each other in {settings.model}: {printable(why)}.\n"
            "Leave out pack=true."
        )

    @functools.cache
    def writer(stage: Stage) -> "ShardWriter":
        from prep.chat.rendering import Renderer
        from prep.chat.samples import Rules
        from prep.chat.writing import ShardWriter
        from prep.text.corpus import Corpus

        corpus = Corpus(source.files, replace(settings.read_options(), chats=True))
        seed = settings.seed if settings.val_samples else None
        rules = Rules(max_length, settings.too_long == "cut", seed, settings.train_on)
        renderer = Renderer(
            stage, corpus, model, rules, settings.on_error == "skip", settings.trust_remote_code
        )
        return ShardWriter(
            renderer,
            settings.trainer,
            settings.pack,
            settings.val_samples,
            given.may_lose_tokens,
            weights,
            settings.seed,
        )

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        outcome = writer(stages[0]).outcome(model.template_text())
        choice = writer(stages[0]).renderer.corpus.choice_through(len(source.files) - 1)
        apart = {"keeps_samples_apart": not why_samples_meet(config()) if config() else None}
        return [replace(outcome, stats=outcome.stats | source.stats(choice) | apart)]

    files = [TEMPLATE] if settings.chat_template else []
    target = Target("sft", settings, [*source.inputs, *model.inputs], files, trainer.patterns())
    return Plan(
        [target],
        finish,
        libraries=("jinja2", "tokenizers", "pyarrow", *source.libraries),
        phases=[
            lambda stages: writer(stages[0]).renderer.phase(),
            lambda stages: writer(stages[0]).assigning(),
            lambda stages: writer(stages[0]).writing(),
        ],
    )


def _accept(settings: SftSettings, manifest: Manifest) -> None:
    refuse_skipped_rows(settings, manifest)
    if not settings.may_lose_tokens:
        stats = manifest.stats
        report.refuse_lost_tokens(
            lost_tokens(manifest), stats["trained_tokens"], stats["dropped"], DEFAULT_LENGTH
        )


TASK = Task(
    name="sft",
    about="Turn chats into token ids and labels for fine-tuning.",
    example="dataset.path=my/chats.jsonl model=HuggingFaceTB/SmolLM2-135M-Instruct pack=true out=data/sft",
    settings=SftSettings,
    label=lambda settings: f"{settings.source_label()}-{Path(settings.model or '').name}",
    plan=plan,
    figures=report.figures,
    headlines=report.headlines,
    sections=report.sections,
    accept=_accept,
    warnings=report.warnings,
    corrections=(*SOURCE_CORRECTIONS, *SFT_CORRECTIONS),
    inspection=Inspection(formats=[MASKED_SAMPLES]),
)
