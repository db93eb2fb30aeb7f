"""`task=mix`: blends, shuffles, cuts or converts finished token artifacts, without tokenizing again."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prep.core.errors import SettingsError
from prep.core.plan import Job, Outcome, Plan
from prep.core.settings import Role, flag, key, list_of, location, number, or_all, positive
from prep.core.stage import Stage
from prep.core.units import parse_count, show_count
from prep.tasks.task import Task
from prep.tasks.token_files import TokenFiles
from prep.tokens import shown
from prep.tokens.artifact import TokenArtifact
from prep.tokens.mixing.recipe import Recipe


@dataclass(frozen=True)
class Settings(TokenFiles):
    inputs: tuple[str, ...] = key((), list_of(location), "The folders of finished token artifacts.")
    weights: tuple[float, ...] = key(
        (), list_of(number), "Their shares of tokens. Without any, all is taken."
    )
    tokens: int | None = key(None, or_all(positive), "Train tokens to write, or `all`.", Role.SELECTION)
    val_tokens: int | None = key(
        None, or_all(parse_count), "A cap on val. By default, all that the shares allow."
    )
    repeat: bool = key(False, flag, "Read an input again when it is too small for its share.")
    shuffle: bool = key(False, flag, "Shuffle whole documents across all of train.")
    seed: int = key(0, parse_count, "The seed of the shuffle.")
    dedup: bool = key(False, flag, "Drop exact repeats, and train documents that are in val.")


def plan(settings: Settings, job: Job) -> Plan:
    if not settings.inputs:
        raise SettingsError("Say what to mix, as in inputs=data/web,data/code.")
    recipe = Recipe(
        [TokenArtifact.open(each) for each in settings.inputs],
        settings.weights,
        settings.tokens,
        settings.val_tokens,
        settings.repeat,
        settings.dedup,
        settings.seed if settings.shuffle else None,
    )
    layout = settings.file_layout()
    width = 2 if layout.spec.dtype(recipe.inputs[0].vocabulary.size) == "uint16" else 4
    # A shuffle's runs stand beside its output until the end.
    size = recipe.train_tokens * width * (1 + settings.shuffle)

    def finish(stages: Sequence[Stage]) -> list[Outcome]:
        from prep.tokens.mixing.mix import mix

        return [mix(stages[0], recipe, layout)]

    def describe() -> Iterator[str]:
        for artifact, share in zip(recipe.inputs, recipe.shares, strict=True):
            tokens = share * recipe.train_tokens
            epochs = tokens / artifact.tokens("train")
            yield f"take   {show_count(tokens)} tokens ({share:.1%}, {epochs:.2f} epochs) of {artifact.manifest.folder}"

    return Plan([settings.target([each.input for each in recipe.inputs], size)], finish, describe=describe)


def label(settings: Settings) -> str:
    names = "-".join(os.path.basename(each)[:16] for each in settings.inputs[:3])
    return f"{names}-{show_count(settings.tokens) if settings.tokens else 'all'}"


TASK = Task(
    name="mix",
    about="Blend, shuffle, cut or convert finished token files.",
    example="inputs=data/web,data/code weights=0.7,0.3 tokens=1M shuffle=true",
    settings=Settings,
    label=label,
    plan=plan,
    figures=shown.figures,
    sections=shown.sections,
)
