"""`task=tokenize`: text in, token files out, cut into train and val."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prep.core.claim import pinned_commits
from prep.core.errors import InputError
from prep.core.manifest import Manifest
from prep.core.plan import Job, Outcome, Plan, Target
from prep.core.settings import Role, flag, group, key, one_of, or_all, positive
from prep.core.stage import Stage
from prep.core.units import parse_count, show_count, show_size
from prep.tasks.dataset import Dataset
from prep.tasks.task import Task
from prep.tasks.tokenizer import TokenizerSettings
from prep.tokens import shown
from prep.tokens.shortfall import check_train


@dataclass(frozen=True)
class Settings:
    dataset: Dataset = group(Dataset)
    tokenizer: TokenizerSettings = group(TokenizerSettings)
    tokens: int | None = key(None, or_all(positive), "Train tokens to write, or `all`.", Role.SELECTION)
    val_tokens: int = key(5_000_000, parse_count, "Val tokens to write.")
    val_every: int = key(100, positive, "Every so many rows, one goes to val until it is full.")
    format: str = key("nanogpt", one_of("nanogpt"), "The trainer whose files are written.")
    allow_short: bool = key(False, flag, "Accept a source that ends before `tokens`.", Role.FREE)
    on_error: str = key(
        "stop", one_of("stop", "skip"), "At a bad row: `stop`, or `skip` and list it.", Role.FREE
    )
    engine: str = key("auto", one_of("auto", "reference"), "`reference` turns the fast path off.", Role.FREE)


def plan(settings: Settings, job: Job) -> Plan:
    files, inputs = settings.dataset.find(job, pinned_commits(job.out, "tokens"))
    tokenizer = settings.tokenizer.find()
    target = Target(
        "tokens",
        settings,
        inputs=[*inputs, tokenizer.input],
        files=["val.bin", "train.bin"],
        size=2 * min(settings.tokens, sum(file.size for file in files) // 8) if settings.tokens else None,
        tracks_inputs=True,
    )

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        from prep.text.corpus import Corpus
        from prep.tokens.cut import Budget
        from prep.tokens.encoder import Encoder
        from prep.tokens.tokenize import Tokenization

        source = Corpus(files, settings.dataset.options())
        encoder = Encoder(tokenizer.load(), job.workers, fast=settings.engine == "auto")
        budget = Budget(settings.tokens, settings.val_tokens, settings.val_every)
        return [
            Tokenization(stages[0], source, encoder, budget, settings.on_error == "skip").run(
                settings.allow_short
            )
        ]

    def describe() -> Iterator[str]:
        train = (
            f"{show_count(settings.tokens)} tokens ({show_size(2 * settings.tokens)})"
            if settings.tokens
            else "all"
        )
        val = f"{show_count(settings.val_tokens)} tokens, from one row in {settings.val_every}"
        yield f"cut    train: {train}; val: {val}"

    return Plan([target], finish, describe=describe, libraries=("tiktoken", "gigatoken", "pyarrow"))


def accept(settings: Settings, manifest: Manifest) -> None:
    check_train(settings.tokens, manifest.stats["train"]["tokens"], settings.allow_short)
    if (bad := manifest.stats["rows"]["bad"]) and settings.on_error == "stop":
        raise InputError(
            f"The source has {bad:,} bad rows, listed in {manifest.path}.\nPass on_error=skip to accept that."
        )


def label(settings: Settings) -> str:
    budget = show_count(settings.tokens) if settings.tokens else "all"
    return f"{settings.dataset.label()}-{settings.tokenizer.name.rpartition('/')[2]}-{budget}"


TASK = Task(
    name="tokenize",
    about="Turn text into the token files that a trainer reads.",
    example="dataset.path=my/corpus tokens=10M val_tokens=100k out=data/corpus",
    settings=Settings,
    label=label,
    plan=plan,
    figures=shown.figures,
    sections=shown.sections,
    accept=accept,
)
