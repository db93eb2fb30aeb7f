"""`task=samples`: turns chats or text into the token ids and loss masks that a draft model is trained on."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from prep.chat import report
from prep.chat.model import chat_model
from prep.chat.trainers import DATA, FREQUENCIES, INFO, STATE
from prep.core.quantities import parse_count
from prep.core.settings import Role, flag, group, key, location, location_or_hub, or_all, positive
from prep.engine.claim import pinned_commits
from prep.engine.job import Job, Target
from prep.engine.phases import Outcome, Phase, Plan
from prep.engine.stage import Stage
from prep.migrations.chats import SAMPLES_CORRECTIONS, inputs_as_recorded
from prep.migrations.datasets import CORRECTIONS
from prep.tasks.task import Task
from prep.text.dataset import Dataset, on_error_key
from prep.text.report import refuse_skipped_rows, source_figures, source_warnings

if TYPE_CHECKING:
    from prep.chat.rendering import Renderer

log = logging.getLogger(__name__)

_DRAWS = 7


@dataclass(frozen=True)
class SamplesSettings:
    dataset: Dataset = group(Dataset)
    model: str | None = key(
        None, location_or_hub, "The target model, for its tokenizer and chat template: a hub id or a folder."
    )
    max_length: int = key(8192, positive, "Samples are cut to this many tokens.")
    max_samples: int | None = key(
        None,
        or_all(positive),
        "Keep only the first samples. After the shuffle, these are a random draw.",
        Role.SELECTION,
    )
    shuffle: bool = key(
        True, flag, "Write the chats in a random order, since the trainer splits by position."
    )
    seed: int = key(0, parse_count, "Chooses that order.")
    chat_template: str | None = key(None, location, "A Jinja file to use in place of the model's template.")
    on_error: str = on_error_key()
    trust_remote_code: bool = key(False, flag, "Let the model's repository run its own code.", Role.FREE)


def plan(settings: SamplesSettings, job: Job) -> Plan:
    pins = pinned_commits(job.out)
    model = chat_model(settings.model, settings.chat_template, pins)
    source = settings.dataset.resolve(job, pins)
    files, inputs = source.files, source.inputs
    if settings.chat_template and all(file.is_plain_text for file in files):
        log.warning("chat_template has no effect: plain text is trained on in full, without a template.")
    if settings.seed and not settings.shuffle:
        log.warning("seed has no effect with shuffle=false.")

    @functools.cache
    def renderer(stage: Stage) -> "Renderer":
        from prep.chat.rendering import Renderer
        from prep.chat.samples import Rules
        from prep.text.corpus import Corpus

        corpus = Corpus(files, replace(settings.dataset.options(), chats=True))
        seed = settings.seed if settings.shuffle else None
        rules = Rules(settings.max_length, True, seed, draft=True, max_samples=settings.max_samples)
        return Renderer(stage, corpus, model, rules, settings.on_error == "skip", settings.trust_remote_code)

    def draw(count: int, stages: Sequence[Stage]) -> Phase:
        return renderer(stages[0]).drawing(count)

    def render(drawn: int | None, stages: Sequence[Stage]) -> Phase:
        return renderer(stages[0]).phase(drawn)

    def write(stages: Sequence[Stage]) -> Phase:
        from prep.chat.writing import writing_draft

        return writing_draft(renderer(stages[0]))

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        from prep.chat.writing import draft_outcome

        if stages[0].files_to_remove and (job.out / "hidden_states").exists():
            log.warning(
                "The hidden states in %s belong to the samples being replaced. Compute them again.", job.out
            )
        outcome = draft_outcome(renderer(stages[0]))
        choice = renderer(stages[0]).corpus.choice_through(len(files) - 1)
        return [replace(outcome, stats=outcome.stats | source.stats(choice))]

    target = Target(
        "samples",
        settings,
        [*inputs, *inputs_as_recorded(model.inputs, model.files, job.out)],
        [DATA, FREQUENCIES, INFO, STATE],
    )
    # Most rows give a sample or more, so a few more than max_samples are drawn, and then more if need be.
    wanted = settings.max_samples if settings.shuffle else None
    draws = [(wanted * 9 // 8 + 32) * 4**attempt for attempt in range(_DRAWS)] if wanted else []
    tries = (functools.partial(step, count) for count in draws for step in (draw, render))
    phases: list[Callable[[Sequence[Stage]], Phase]] = [*tries, functools.partial(render, None), write]
    return Plan([target], finish, libraries=("jinja2", "tokenizers", "pyarrow"), phases=phases)


TASK = Task(
    name="samples",
    about="Turn chats into the samples that a draft model is trained on.",
    example="dataset.path=my/chats.jsonl model=HuggingFaceTB/SmolLM2-135M-Instruct out=data/samples",
    settings=SamplesSettings,
    label=lambda settings: f"{settings.dataset.label()}-{Path(settings.model or '').name}",
    plan=plan,
    figures=lambda manifest: report.samples_figures(manifest) | source_figures(manifest.stats),
    headlines=report.samples_headlines,
    sections=report.samples_sections,
    accept=refuse_skipped_rows,
    warnings=source_warnings,
    corrections=(*CORRECTIONS, *SAMPLES_CORRECTIONS),
)
