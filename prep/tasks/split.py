"""`task=split`: related checkpoints as the parts that they share and the parts that they do not."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from prep.checkpoints.checkpoint import TORCH, Checkpoint
from prep.checkpoints.inputs import (
    STATE_HELP,
    STRIP_HELP,
    check_layouts,
    described,
    file_stem,
    label_of,
    left_out,
    open_inputs,
    reading_stats,
)
from prep.checkpoints.model import Companions
from prep.checkpoints.names import SUFFIX, index_name
from prep.checkpoints.splitting import (
    REST,
    Files,
    SplitRecipe,
    adopt_or_write,
    comparing,
    files_by_recipe,
    identical_files,
    parse_recipe,
    typed_recipe,
)
from prep.checkpoints.writing import Copy, SharedTensorsDiffer, TensorFile, copying, write_small
from prep.core.errors import InputUnavailable, SettingsError
from prep.core.settings import Role, key, list_of, location_or_hub, set_of, text
from prep.core.untrusted import slug
from prep.engine.job import Job, Target
from prep.engine.phases import Outcome, Plan
from prep.engine.stage import Stage
from prep.inspection.format import Inspection
from prep.migrations.checkpoints import SPLIT_CORRECTIONS
from prep.quant import report
from prep.quant.variants import DEFAULT_VARIANTS
from prep.stores.store import Store, open_store
from prep.tasks.task import Task

_ADOPTS = "check  files that are there already, and adopt those that are right"


@dataclass(frozen=True)
class SplitSettings:
    input: tuple[str, ...] = key(
        (), list_of(location_or_hub), "The recipe's root; for `auto`, two or more checkpoints."
    )
    recipe: SplitRecipe = key(
        SplitRecipe({}, ()), parse_recipe, "`ming`, `auto`, or the path of a YAML recipe."
    )
    variants: tuple[str, ...] = key(
        DEFAULT_VARIANTS, set_of(file_stem), "What {variant} stands for in the recipe.", Role.SELECTION
    )
    state: str | None = key(None, text, STATE_HELP)
    strip: str | None = key(None, text, STRIP_HELP)

    def parts(self) -> list["SplitSettings"]:
        return (
            [replace(self, variants=(each,)) for each in self.variants] if self.recipe.by_variant else [self]
        )


@dataclass(frozen=True)
class _Artifact:
    target: Target
    sources: Sequence[Checkpoint]
    files: Files


def plan(settings: SplitSettings, job: Job) -> Plan:
    if not settings.recipe.groups:
        return _auto(settings, job)
    artifacts = {each.target.name: each for each in _by_recipe(settings, job)}
    begun = set[Stage]()

    def write(stage: Stage, files: Iterable[TensorFile[Copy]]) -> None:
        begun.add(stage)
        try:
            adopt_or_write(stage, files)
        except SharedTensorsDiffer:  # the recipe is wrong, for the other variants too
            for each in begun:
                each.discard_all()
            raise

    return Plan(
        [each.target for each in artifacts.values()],
        lambda stages: [
            _outcome(stage, artifacts[stage.target.name].sources, Companions()) for stage in stages
        ],
        describe=lambda: [*described([file for each in artifacts.values() for file in each.files]), _ADOPTS],
        units={name: copying(each.files, write) for name, each in artifacts.items()},
    )


def _outcome(stage: Stage, sources: Sequence[Checkpoint], companions: Companions) -> Outcome:
    entries = [write_small(stage, *each) for each in companions.files.items()] + stage.unit_files
    infos = [entry.info or {} for entry in stage.unit_files]
    stats = {name: sum(info[name] for info in infos) for name in ("tensors", "tensor_bytes")}
    read = sum(tensor.bytes for source in sources for tensor in source.tensors)
    earlier = {entry.path for entry in stage.previous.files} if stage.previous else ()
    adopted = len(set(stage.published()).difference(earlier)) if stage.target.adopts else 0
    stats |= {"source_bytes": read, "bytes_saved": read - stats["tensor_bytes"], "adopted": adopted}
    return Outcome(entries, stats | reading_stats(sources) | left_out(companions))


def _by_recipe(settings: SplitSettings, job: Job) -> list[_Artifact]:
    if len(settings.input) != 1:
        raise SettingsError(
            "This recipe takes one input, its root folder. For a list of checkpoints, pass recipe=auto."
        )
    location, recipe = settings.input[0], settings.recipe
    root = open_store(location if "://" in location else os.path.abspath(location))
    if not (root.path.is_dir() if root.path else any(root.listdir())):
        raise InputUnavailable(
            f"{root} is not a folder. A recipe's input is the one that its sources lie under."
        )
    located = [
        (own, {name: _located(root, path, own.variants[0]) for name, path in recipe.sources.items()})
        for own in settings.parts()
    ]
    if missing := [path for _, paths in located for path in paths.values() if not _exists(root, path)]:
        listed = "".join(f"\n  {root}/{path}" for path in missing)
        raise InputUnavailable(
            f"Sources of the recipe are missing:{listed}\nMake them with task=convert, or narrow variants."
        )
    artifacts = []
    for own, paths in located:
        models = open_inputs(map(root.locate, paths.values()), job, settings.state, settings.strip)
        sources = {name: model.only for name, model in zip(paths, models, strict=True)}
        files = files_by_recipe(recipe, sources, own.variants[0])
        check_layouts(files, {}, job)
        name = f"split_{own.variants[0]}" if recipe.by_variant else "split"
        inputs = [entry for source in sources.values() for entry in source.inputs()]
        size = sum(file.bytes for file in files if not job.output.stat(file.name) or job.force)
        target = Target(name, own, inputs, [file.name for file in files], size=size, adopts=True)
        artifacts.append(_Artifact(target, list(sources.values()), files))
    return artifacts


def _located(root: Store, path: str, variant: str) -> str:
    """Return the path of a source, or of its index if it was written as shards."""
    path = path.replace("{variant}", variant)
    index = index_name(path.removesuffix(SUFFIX))
    return index if not _exists(root, path) and root.stat(index) else path


def _exists(root: Store, path: str) -> bool:
    return bool(root.stat(path) or any(root.at(path).listdir()))


def _auto(settings: SplitSettings, job: Job) -> Plan:
    if len(settings.input) < 2:
        raise SettingsError(
            "recipe=auto takes two or more checkpoints, as in input=a.safetensors,b.safetensors."
        )
    models = open_inputs(settings.input, job, settings.state, settings.strip)
    sources = [model.only for model in models]
    names, companions = [f"shared{SUFFIX}"], Companions()
    for label, model in zip(_labels(settings.input, sources), models, strict=True):
        # With its config and tokenizer beside it, merging a remainder's folder gives a whole model again.
        files = model.companions.files
        names.append(f"{label}/{model.only.stem}{REST}{SUFFIX}" if files else f"{label}{REST}{SUFFIX}")
        companions.files |= {f"{label}/{name}": blob for name, blob in files.items()}
        companions.left_out += [f"{label}/{name}" for name in model.companions.left_out]
    inputs = [entry for model in models for entry in model.only.inputs(*model.companions.files.values())]
    target = Target("split", settings, inputs, [*companions.files, *names], adopts=True)
    return Plan(
        [target],
        lambda stages: [_outcome(stages[0], sources, companions)],
        describe=lambda: [_ADOPTS],
        phases=[
            lambda _: comparing(sources),
            lambda stages: copying(identical_files(sources, names, stages[0]), adopt_or_write),
        ],
    )


def _labels(locations: Sequence[str], sources: Sequence[Checkpoint]) -> list[str]:
    """Name the sources by their files, else by their folders, else with numbers, so that the names differ."""
    own = [
        slug(source.stem if source.origin.format == TORCH and not source.whole_folder else label_of(location))
        for location, source in zip(locations, sources, strict=True)
    ]
    parents = [slug(os.path.basename(os.path.dirname(each))) for each in locations]
    numbered = [f"{label}_{number}" for number, label in enumerate(own, 1)]
    return next(
        ways for ways in (own, parents, numbered) if all(ways) and len({w.lower() for w in ways}) == len(ways)
    )


TASK = Task(
    name="split",
    about="Split the shared parts out of related checkpoints.",
    example="input=base.safetensors,tuned.safetensors recipe=auto out=parts",
    settings=SplitSettings,
    label=lambda settings: "-".join(map(label_of, settings.input[:2])),
    plan=plan,
    figures=report.figures,
    headlines=report.headlines,
    sections=report.sections,
    warnings=report.warnings,
    corrections=SPLIT_CORRECTIONS,
    parts=SplitSettings.parts,
    default_out=lambda settings: (
        settings.input[0] if settings.recipe.groups and len(settings.input) == 1 else None
    ),
    inspection=Inspection(
        rebuild_keys=lambda made, keys: keys | {"recipe": typed_recipe(made.settings["recipe"])}
    ),
)
