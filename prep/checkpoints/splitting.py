"""Splits related checkpoints into what they share and what each has alone, by a recipe or by comparing them."""

import itertools
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.folders import Blob
from prep.checkpoints.header import (
    LAYERS,
    Tensor,
    listed_layers,
    misread_by_mmgp,
    narrowed,
    read_header,
    same_bytes,
)
from prep.checkpoints.names import weight_groups
from prep.checkpoints.writing import Copy, SharedTensorsDiffer, TensorFile, copied_file, write_copies
from prep.core.errors import ConflictError, InputError, SettingsError, nearest
from prep.core.memory import keep_freed_blocks
from prep.core.progress import Progress
from prep.core.settings import as_plain, flag, list_of, location, text
from prep.core.threads import ordered_map
from prep.core.untrusted import printable, some, stays_inside
from prep.engine.phases import Map, Unit
from prep.engine.stage import Stage


@dataclass(frozen=True)
class RecipeGroup:
    name: str
    prefixes: tuple[str, ...]
    """A group without prefixes takes the tensors that no other group takes."""
    shared: bool
    paths: dict[str, str]
    """By source. A shared group has one path, under the first source."""
    metadata: dict[str, str]


@dataclass(frozen=True)
class SplitRecipe:
    sources: dict[str, str]
    """Paths below the root. `auto` has none, and no groups."""
    groups: tuple[RecipeGroup, ...]

    @property
    def by_variant(self) -> bool:
        return any("{variant}" in path for path in self.sources.values())


def parse_recipe(value: Any) -> SplitRecipe:
    """Read a recipe as it is written in YAML, as a manifest stores it, or from the file that it names."""
    if isinstance(value, Mapping) and value.get("file"):
        given = text(value["file"])
        value = _inline(given) if given.startswith('{"') else _load(Path(location(given)))
    body = _table(value, "a recipe", {"auto", "sources", "groups", "file"})
    if isinstance(body.get("groups"), list):
        body = _as_written(body)
    if flag(body.get("auto") or False):
        return SplitRecipe({}, ())
    sources = {name: _path(path) for name, path in _table(body.get("sources"), "sources").items()}
    groups = tuple(
        _group(name, each, list(sources)) for name, each in _table(body.get("groups"), "groups").items()
    )
    paths = [path for group in groups for path in group.paths.values()]
    if len(set(paths)) < len(paths):
        raise SettingsError("two of its outputs have the same path")
    if sum(not group.prefixes for group in groups) > 1:
        raise SettingsError("only one group can go without prefixes and take the rest")
    recipe = SplitRecipe(sources, groups)
    if recipe.by_variant and not all("{variant}" in path for path in paths):
        raise SettingsError("its sources have {variant} in their paths, so every output must too")
    return recipe


def typed_recipe(stored: Mapping[str, Any]) -> str:
    """Return what to type after `recipe=` for the recipe in a manifest: a preset's name, or JSON."""
    package = Path(__file__).parent.parent
    # The presets lie inside an installed package, and beside it in a checkout.
    for preset in (*package.glob("conf/recipe/*.yaml"), *package.parent.glob("conf/recipe/*.yaml")):
        if as_plain(parse_recipe(_load(preset))) == stored:
            return preset.stem
    return json.dumps(_as_written(stored), separators=(",", ":"))


def _as_written(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a recipe from the form that a manifest stores, whose groups are a list."""
    try:
        groups = {
            group["name"]: {name: group[name] for name in ("prefixes", "shared", "metadata") if group[name]}
            | {"path": next(iter(group["paths"].values())) if group["shared"] else group["paths"]}
            for group in stored["groups"]
        }
    except (LookupError, TypeError, AttributeError, StopIteration):
        raise SettingsError("groups must be a table of keys") from None
    return (
        {"sources": stored.get("sources"), "groups": groups}
        if groups or stored.get("sources")
        else {"auto": True}
    )


def _inline(given: str) -> Any:
    try:
        return json.loads(given, parse_float=str)
    except ValueError as error:
        raise SettingsError(f"it is not valid JSON: {error}") from None


def _load(path: Path) -> Any:
    from prep.core.yaml_files import read_yaml

    try:
        return read_yaml(path)
    except OSError as error:
        raise SettingsError(
            f"there is no such preset (ming, auto), and it cannot be read as a file: {error.strerror}"
        ) from None


def _group(name: str, value: Any, sources: list[str]) -> RecipeGroup:
    body = _table(value, f"group {name}", {"prefixes", "shared", "path", "metadata"})
    shared, path = flag(body.get("shared", False)), body.get("path")
    if isinstance(path, str):
        paths = {
            source: _path(path.replace("{source}", source)) for source in sources[: 1 if shared else None]
        }
    else:
        paths = {
            source: _path(each) for source, each in _table(path, f"the path of {name}", set(sources)).items()
        }
        if shared or len(paths) != len(sources):
            raise SettingsError(f"group {name} needs one path{'' if shared else ' for each source'}")
    metadata = _table(body["metadata"], f"the metadata of {name}") if body.get("metadata") else {}
    prefixes = list_of(text)(body.get("prefixes") or [])
    return RecipeGroup(
        name,
        tuple(p.removesuffix("*") for p in prefixes),
        shared,
        paths,
        {k: text(v) for k, v in metadata.items()},
    )


def _table(value: Any, what: str, known: set[str] | None = None) -> dict[str, Any]:
    if not (isinstance(value, Mapping) and value):
        raise SettingsError(f"{what} must be a table of keys")
    for name in value:
        if known and name not in known:
            raise SettingsError(f"{what} has no key {name}.{nearest(str(name), known)}")
    return {str(name): item for name, item in value.items()}


def _path(value: Any) -> str:
    if not stays_inside(path := text(value)):
        raise SettingsError(f"the path {path} must lie below the root")
    return Path(path).as_posix()


log = logging.getLogger(__name__)

Files = list[TensorFile[Copy]]
_COMPARING_UNITS = 256
REST = "_rest"
"""The ending of the stem of a source's own part."""


def files_by_recipe(recipe: SplitRecipe, sources: Mapping[str, Checkpoint], variant: str) -> Files:
    """Plan a recipe's files. Check names, types and shapes now; the bytes are compared as they are copied."""
    sorted_ = {name: _sort_into(recipe.groups, source) for name, source in sources.items()}
    files = []
    for group in recipe.groups:
        for name, path in group.paths.items():
            tensors = sorted_[name][group.name]
            others = [
                (sources[other], sorted_[other][group.name])
                for other in sources
                if group.shared and other != name
            ]
            for other, theirs in others:
                _check_alike(group, sources[name], tensors, other, theirs)
            copies = [
                Copy.of(tensor, [theirs[key] for _, theirs in others]) for key, tensor in tensors.items()
            ]
            files.append(
                copied_file(
                    path.replace("{variant}", variant), copies, sources[name].metadata | group.metadata
                )
            )
    return files


def _sort_into(groups: Sequence[RecipeGroup], source: Checkpoint) -> dict[str, dict[str, Tensor]]:
    found: dict[str, dict[str, Tensor]] = {group.name: {} for group in groups}
    rest = [group for group in groups if not group.prefixes]
    for weight, tensors in weight_groups(source.tensors).items():
        names = [weight, *(tensor.name for tensor in tensors)]
        fitting = [
            group for group in groups if any(name.startswith(group.prefixes) for name in names)
        ] or rest
        if not fitting:
            raise InputError(
                f"No group takes {printable(names[1])} of {source.shown}. Add one without prefixes for the rest."
            )
        found[fitting[0].name] |= {tensor.name: tensor for tensor in tensors}
    for group in groups:
        if not found[group.name]:
            wanted = (
                f"none starts with {' or '.join(group.prefixes)}"
                if group.prefixes
                else "the other groups take all"
            )
            raise InputError(f"The group {group.name} is empty in {source.shown}: of its tensors, {wanted}.")
    return found


def _check_alike(
    group: RecipeGroup, one: Checkpoint, ours: dict[str, Tensor], other: Checkpoint, theirs: dict[str, Tensor]
) -> None:
    between = f"The shared group {group.name} differs between {one.shown} and {other.shown}"
    if odd := ours.keys() ^ theirs.keys():
        raise InputError(f"{between}: only one has {some(sorted(odd))}.")
    for name, tensor in ours.items():
        a, b = (f"{each.dtype} {list(each.shape)}" for each in (tensor, theirs[name]))
        if a != b:
            raise InputError(f"{between}: {printable(name)} is {a} in one and {b} in the other.")


def comparing(sources: Sequence[Checkpoint]) -> Map[list[str]]:
    """Return the phase that finds the weights that are equal in all sources. Each unit returns those among its own."""
    first, *others = (weight_groups(source.tensors) for source in sources)

    def is_shared(weight: str) -> bool:
        ours = first[weight]
        return all(
            [t.name for t in ours] == [t.name for t in other.get(weight, ())]
            and all(map(same_bytes, ours, other[weight]))
            for other in others
        )

    names, count = list(first), min(len(first), _COMPARING_UNITS)
    bounds = itertools.pairwise(len(names) * number // max(1, count) for number in range(count + 1))
    units = [Unit(f"compare {start}-{end}", names[start:end]) for start, end in bounds]

    def run(_: Stage, weights: list[str]) -> list[str]:
        return [tensor.name for weight in filter(is_shared, weights) for tensor in first[weight]]

    keep_freed_blocks()
    return Map(lambda: units, run, total=count, label="Comparing")


def identical_files(sources: Sequence[Checkpoint], names: Sequence[str], stage: Stage) -> Files:
    """Plan a file of the tensors that `comparing` found equal, and a file of the rest for each source."""
    if not (shared := {name for found in stage.unit_results.values() for name in found or ()}):
        raise InputError(
            f"No tensor is the same, under one name, in all of {some(source.shown for source in sources)}."
        )

    def copies(source: Checkpoint, in_common: bool) -> list[Copy]:
        return [Copy.of(tensor) for tensor in source.tensors if (tensor.name in shared) == in_common]

    first = copied_file(names[0], copies(sources[0], True), sources[0].metadata)
    agreed = {
        k: v for k, v in first.metadata.items() if k == LAYERS or all(s.metadata.get(k) == v for s in sources)
    }
    remainders = [
        copied_file(name, copies(s, False), s.metadata) for name, s in zip(names[1:], sources, strict=True)
    ]
    return [TensorFile(first.name, first.specs, agreed), *remainders]


def adopt_or_write(stage: Stage, files: Iterable[TensorFile[Copy]]) -> None:
    _adopt_existing(stage, files := list(files))
    write_copies(stage, [file for file in files if not stage.finished(file.name)])


def _adopt_existing(stage: Stage, files: Files) -> None:
    """Adopt the files in `out` that another tool wrote correctly."""
    known = set(stage.recorded()) | stage.files_to_remove
    found = [file for file in files if file.name not in known and (stage.job.out / file.name).is_file()]

    def adopt(file: TensorFile[Copy]) -> bool:
        path = stage.job.out / file.name
        if (why := difference(Blob.of(path), file)) is None:
            stage.adopt(file.name, file.info)
        elif not stage.job.force:
            raise ConflictError(
                f"{path} is in the way, and is not right: {why}.\nMove it, or replace it with force=true."
            )
        progress.advance(file.tensor_bytes)
        return why is None

    with Progress("Checking existing files", sum(file.tensor_bytes for file in found)) as progress:
        adopted = sum(ordered_map(adopt, found, stage.job.workers))
    if adopted:
        log.info("Adopted %s existing files, whose content is right.", adopted)


def difference(blob: Blob, file: TensorFile[Copy]) -> str | None:
    """Say how an existing file differs in content from what would be written, whatever its padding."""
    if found := _header_difference(blob, file):
        return found
    held = {tensor.name: tensor for tensor in read_header(blob)[1]}
    for copy in file.specs:
        for duplicate in copy.duplicates:
            if not same_bytes(copy.original, duplicate):
                raise SharedTensorsDiffer(copy.original, duplicate)
        if not same_bytes(held[copy.name], copy.original):
            return f"{printable(copy.name)} differs from its source"
    return None


def _header_difference(blob: Blob, file: TensorFile[Copy]) -> str | None:
    try:
        metadata, tensors = read_header(blob)
        # Other tools keep the whole list of layers, where we narrow it.
        layers = listed_layers(narrowed(metadata, tensors))
    except InputError as error:
        return str(error).replace(blob.shown, "it").rstrip(".")
    if misread := misread_by_mmgp(tensors):
        return misread
    held = {tensor.name: tensor for tensor in tensors}
    if odd := held.keys() ^ {copy.name for copy in file.specs}:
        return f"it lacks, or should not have, {some(sorted(odd))}"
    keys = {name for name, _ in metadata.items() ^ file.metadata.items()}
    if keys := keys - {LAYERS} if layers == listed_layers(file.metadata) else keys:
        return f"its metadata differs in {some(sorted(keys))}"
    odd_ones = (c.name for c in file.specs if (c.dtype, c.shape) != (held[c.name].dtype, held[c.name].shape))
    return next((f"{printable(name)} differs from its source" for name in odd_ones), None)
