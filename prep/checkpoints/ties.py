"""Weights that share their values, such as a head and its embedding, and the config that says whether they do."""

from collections.abc import Sequence
from dataclasses import replace

from prep.checkpoints.architectures import (
    TIE,
    Config,
    Shapes,
    embedding_and_head,
    has_row_per_token,
    may_be_tied,
    stated,
    with_settings,
)
from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.header import WIDE_FLOATS, Tensor
from prep.checkpoints.model import Model
from prep.checkpoints.skeletons import Skeleton, skeleton_of
from prep.checkpoints.writing import same_bytes
from prep.core.names import some

Ties = list[list[str]]


def ties_of(config: Config, shapes: Shapes, skeleton: Skeleton | None) -> Ties:
    """List the groups of names that the config ties. A checkpoint with these shapes has the first of each."""
    pair = embedding_and_head(config, shapes) if may_be_tied(config) else None
    if skeleton is None or (
        pair and [list(group) for group in skeleton.ties] == [list(map(skeleton.place, pair))]
    ):
        return [list(pair)] if pair else []
    names = {skeleton.place(name): name for name in shapes} if skeleton.ties else {}
    groups = (
        sorted((names.get(n, n) for n in group), key=lambda n: n not in shapes) for group in skeleton.ties
    )
    return [group for group in groups if group[0] in shapes]


def untied(config: Config, skeleton: Skeleton | None) -> dict[str, object]:
    """Return the config for a model that has each tied weight on its own.

    Where the setting means something else too, it stays: transformers does not tie tensors that differ.
    """
    return with_settings(config, {TIE: False} if skeleton is None or skeleton.can_untie() else {})


def with_true_ties(model: Model, ask: bool) -> Model:
    """Untie a config whose weights differ, and leave out a state dict's head that repeats its embedding.

    `ask` allows importing transformers, which knows the ties of every architecture.
    """
    if model.is_pipeline or stated(config := model.only.read_config(), TIE) is False or not config:
        return model
    checkpoint, shapes, tokens = model.only, _shapes(model.only), stated(config, "vocab_size") or 0
    tables = sum(len(shape) == 2 and has_row_per_token(name, shape, tokens) for name, shape in shapes.items())
    skeleton = skeleton_of(config, ask and tables > 1 and not embedding_and_head(config, shapes))
    ties = ties_of(config, shapes, skeleton)
    if differing := _differing(checkpoint, ties):
        return _untie(model.with_only(_with_copies(checkpoint, ties)), skeleton, differing)
    # Without the key, the default depends on the architecture. Keeping both is right either way.
    drops = checkpoint.origin.is_state_dict and stated(config, TIE) is True
    return model.with_only(_without_repeated_head(checkpoint)) if drops else model


def with_heads_alike(models: Sequence[Model]) -> list[Model]:
    """If one of the models has no head because its config ties it, leave out the others' tied heads too."""
    plain = [model.only for model in models if not model.is_pipeline]
    headless = [each for each in plain if not _embedding_and_head(each)]
    if len(headless) == len(plain) or not any(
        each.config and may_be_tied(each.read_config()) for each in headless
    ):
        return list(models)
    return [
        each if each.is_pipeline else each.with_only(_without_repeated_head(each.only)) for each in models
    ]


def with_ties_alike(models: Sequence[Model], main: int) -> list[Model]:
    """Give every model the tied weights that any of them has. If one has trained them apart, untie the main one."""
    models = with_heads_alike(models)
    configs = [{} if each.is_pipeline else each.only.read_config() for each in models]
    tied = next((n for n, config in enumerate(configs) if config and stated(config, TIE) is not False), None)
    if tied is None or any(each.is_pipeline for each in models):
        return models
    shapes = [_shapes(each.only) for each in models]
    alike = (
        all(each.keys() == shapes[0].keys() for each in shapes)
        and len({stated(c, TIE) for c in configs if c}) == 1
    )
    skeleton, held = skeleton_of(configs[tied], ask=not alike), {name for each in shapes for name in each}
    ties = ties_of(configs[tied], shapes[tied], skeleton)
    differing = next(filter(None, (_differing(each.only, ties) for each in models)), None)
    ties = [[name for name in group if name in held or differing] for group in ties]
    models = [
        each.with_only(_with_copies(each.only, ties)) if stated(config, TIE) is not False else each
        for each, config in zip(models, configs, strict=True)
    ]
    if differing and configs[main] and stated(configs[main], TIE) is not False:
        models[main] = _untie(models[main], skeleton, differing)
    return models


def _shapes(checkpoint: Checkpoint) -> Shapes:
    return {tensor.name: tensor.shape for tensor in checkpoint.tensors}


def _same(one: Tensor, other: Tensor) -> bool:
    return replace(one, name=other.name) == other or same_bytes(one, other)


def _differing(checkpoint: Checkpoint, ties: Ties) -> list[str]:
    """Name tied tensors that are not the same. Quantised ones cannot be compared, and are taken to be."""
    tensors = {each.name: each for each in checkpoint.tensors if each.dtype in WIDE_FLOATS}
    groups = ([tensors[name] for name in group if name in tensors] for group in ties)
    return next(([g[0].name, each.name] for g in groups for each in g[1:] if not _same(g[0], each)), [])


def _with_copies(checkpoint: Checkpoint, ties: Ties) -> Checkpoint:
    """Give the tied weights that a checkpoint lacks the values of the first that it has."""
    tensors = {each.name: each for each in checkpoint.tensors}
    for group in ties:
        if source := next((tensors[name] for name in group if name in tensors), None):
            tensors |= {name: replace(source, name=name) for name in group if name not in tensors}
    return checkpoint.with_tensors(tensors.values())


def _untie(model: Model, skeleton: Skeleton | None, differing: list[str]) -> Model:
    checkpoint = model.only.noting(f"untied {some(differing[1:])} from {some(differing[:1])}")
    return model.with_only(checkpoint).with_config(untied(checkpoint.read_config(), skeleton))


def _embedding_and_head(checkpoint: Checkpoint) -> list[Tensor]:
    """Return both of them, or else nothing."""
    pair = embedding_and_head({}, _shapes(checkpoint)) or ()
    found = sorted(
        (each for each in checkpoint.tensors if each.name in pair), key=lambda t: pair.index(t.name)
    )
    return found if len(found) == 2 else []


def _without_repeated_head(checkpoint: Checkpoint) -> Checkpoint:
    """A state dict has a tied weight under both names, and `save_pretrained` writes only the embedding."""
    if not ((pair := _embedding_and_head(checkpoint)) and _same(*pair)):
        return checkpoint
    origin = replace(checkpoint.origin, left_out=(f"{pair[1].name} (tied)", *checkpoint.origin.left_out))
    return replace(checkpoint, tensors=[t for t in checkpoint.tensors if t is not pair[1]], origin=origin)
