"""The weights that a loader builds from a config, how a checkpoint's compare with them, and which of them are tied.

A plain `Skeleton` comes from headers and arithmetic. `built_by_transformers` asks the loader itself, which takes
seconds to import and may not be installed.
"""

import contextlib
import functools
import importlib.util
import inspect
import itertools
import json
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from prep.checkpoints.architectures import (
    TASK_HEAD,
    TIE,
    Config,
    Shape,
    Shapes,
    class_of,
    decoder_shapes,
    describes_weights,
    embedding_and_head,
    has_row_per_token,
    may_be_tied,
    stated,
    with_settings,
)
from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.header import WIDE_FLOATS, Tensor, same_bytes
from prep.checkpoints.model import Model
from prep.core.untrusted import natural_key, printable, some

log = logging.getLogger(__name__)

INSTALL = "Install prep's torch extra, so that transformers can tell."
_LIBRARIES = ("torch", "transformers", "accelerate")
BUFFER = re.compile(
    r"(.*\.)?(inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias|_extra_state|n_averaged)"
)
"""What old releases of transformers saved and new ones compute, and what trainers add."""
_POOLER = re.compile(r"((\w*encoder|\w+_model)\.)?pooler\..*")
_FOR_TRAINING = re.compile(r"(.*\.)?(masked_spec_embed|mask_token|num_batches_tracked)")
"""What published models may lack, since their outputs do without it."""
_SET_ASIDE = re.compile(r"(quantization|compression)_config|auto_map")
_TASKS = (
    *("FOR_IMAGE_TEXT_TO_TEXT_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_SPEECH_SEQ_2_SEQ_", "FOR_MASKED_LM_"),
    *(
        "FOR_CAUSAL_LM_",
        "FOR_SEQUENCE_CLASSIFICATION_",
        "FOR_TOKEN_CLASSIFICATION_",
        "FOR_QUESTION_ANSWERING_",
    ),
    *("FOR_IMAGE_CLASSIFICATION_", "FOR_AUDIO_CLASSIFICATION_", "FOR_CTC_", ""),
)


@dataclass
class Misfit:
    missing: list[str] = field(default_factory=list)
    """Weights of the model that would be random."""
    unused: list[str] = field(default_factory=list)
    """Tensors of the checkpoint that would be ignored."""
    shapes: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    """For a weight of the model: the shape that the checkpoint has, and the one that it should have."""
    failure: str | None = None
    has_task_head: bool = False
    """Such a head reads the pooler's output, if the model has a pooler."""

    @property
    def needed(self) -> list[str]:
        idle = [BUFFER, _FOR_TRAINING, *([] if self.has_task_head else [_POOLER])]
        return [name for name in self.missing if not any(each.fullmatch(name) for each in idle)]

    @property
    def problem(self) -> str | None:
        """Say in one sentence what is wrong, if anything is."""
        shapes = [
            f"{name} is {list(held)}, not {list(wanted)}" for name, (held, wanted) in self.shapes.items()
        ]
        found = [self.failure] if self.failure else []
        found += [some(shapes, 2)] if shapes else []
        found += [f"it lacks {some(self.needed, 3)}, which would be random"] if self.needed else []
        found += [f"{some(self.unused, 3)} would be ignored"] if self.unused else []
        return f"{'; '.join(found)}." if found else None


class Skeleton:
    def __init__(self, by: str, shapes: Shapes, ties: Sequence[Sequence[str]] = ()) -> None:
        """`by` says in a message where it comes from. Each of `ties` is a weight and those that share its values."""
        self.by, self.shapes, self.ties = by, shapes, ties
        self.trunk = "model." if "model.embed_tokens.weight" in shapes else ""
        """The prefix that a model without a head leaves out."""

    def place(self, name: str) -> str | None:
        """Name the weight that a tensor of a checkpoint is loaded into."""
        return next((each for each in (name, self.trunk + name) if each in self.shapes), None)

    def converts(self, name: str) -> bool:
        """Tell whether the loader stacks, divides or permutes a tensor."""
        return False

    def can_untie(self) -> bool:
        """Tell whether `tie_word_embeddings: false` unties the weights and changes nothing else."""
        return True

    def compare(self, shapes: Shapes) -> Misfit:
        places = {name: self.place(name) for name in shapes}
        held = {place: shapes[name] for name, place in places.items() if place}
        given = {*held, *(name for group in self.ties if not held.keys().isdisjoint(group) for name in group)}
        return Misfit(
            [name for name in self.shapes if name not in given],
            [name for name, place in places.items() if place is None],
            {name: (shape, self.shapes[name]) for name, shape in held.items() if shape != self.shapes[name]},
        )


def from_sizes(config: Config) -> Skeleton | None:
    if not (known := decoder_shapes(config)):
        return None
    return Skeleton(
        "the config's sizes", known[0], [("model.embed_tokens.weight", "lm_head.weight")] * known[1]
    )


def skeleton_of(config: Config, ask: bool = True) -> Skeleton | None:
    """Return the skeleton that is the cheapest to get. `ask` allows importing transformers."""
    return from_sizes(config) or (built_by_transformers(config) if ask else None)


def can_ask_transformers() -> bool:
    return all(importlib.util.find_spec(name) for name in _LIBRARIES)


def classes_for(config: Config) -> list[str]:
    """List transformers' classes for a type of model, generators first. Empty without transformers."""
    if not _worth_asking(config):
        return []
    from transformers.models.auto import modeling_auto

    tables = (getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES", {}) for task in _TASKS)
    names = (table.get(config["model_type"]) for table in tables)
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def _worth_asking(config: Config) -> bool:
    return describes_weights(config) and isinstance(config.get("model_type"), str) and can_ask_transformers()


def built_by_transformers(config: Config) -> "Loaded | None":
    """Build the model on the meta device, or return None if transformers does not know it. No remote code runs."""
    if not _worth_asking(config):
        return None
    return _built(json.dumps({key: value for key, value in config.items() if not _SET_ASIDE.fullmatch(key)}))


@functools.lru_cache(maxsize=4)
def _built(text: str) -> "Loaded | None":
    config = json.loads(text)
    try:
        with quietly():
            return Loaded(config, class_of(config) or classes_for(config)[0])
    except Exception as error:  # a newer class, a missing library, or a broken installation
        log.debug("transformers cannot build %s: %r", config.get("model_type"), error)
        return None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep transformers' reports on missing weights, and its progress bars, off the terminal."""
    theirs = importlib.import_module("transformers.utils.logging")
    level, bars = theirs.get_verbosity(), theirs.is_progress_bar_enabled()
    theirs.set_verbosity(logging.CRITICAL)
    theirs.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        theirs.set_verbosity(level)
        if bars:
            theirs.enable_progress_bar()


def _config_object(config: Config, name: str) -> Any:
    import transformers

    def decoded(table: dict[str, Any]) -> Any:  # how transformers writes infinity
        return float(table["__float__"]) if table.keys() == {"__float__"} else table

    known = config["model_type"] in transformers.CONFIG_MAPPING
    kind = (
        transformers.CONFIG_MAPPING[config["model_type"]]
        if known
        else getattr(transformers, name).config_class
    )
    return kind.from_dict(json.loads(json.dumps(config), object_hook=decoded))


class Loaded(Skeleton):
    """A model of transformers, whose tensors have shapes and no values."""

    def __init__(self, config: Config, name: str) -> None:
        import torch
        import transformers
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        self._config, self._name = config, name
        with torch.device("meta"):
            self.model = getattr(transformers, name)._from_config(_config_object(config, name))
        self._state, ties = self.model.state_dict(), dict[str, list[str]]()
        for target, source in self.model.get_expanded_tied_weights_keys(all_submodels=True).items():
            group = next((each for each in ties.values() if source in each), None)
            (group or ties.setdefault(source, [source])).append(target)
        shapes = {key: tuple(tensor.shape) for key, tensor in self._state.items() if torch.is_tensor(tensor)}
        super().__init__(f"transformers' {name}", shapes, list(ties.values()))
        self.trunk = f"{self.model.base_model_prefix}."
        steps = get_model_conversion_mapping(self.model)
        self._steps: list[Any] = [
            [each for each in steps if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
        ]
        self._renamed = functools.cache(self._rename)

    def _rename(self, name: str) -> tuple[str, str | None]:
        """Return a tensor's name in the model, and the pattern by which it is converted, if it is."""
        from transformers.core_model_loading import rename_source_key

        new, pattern = rename_source_key(name, self._steps[0], self._steps[1], self.trunk[:-1], self._state)
        return (name, None) if new not in self.shapes and name in self.shapes else (new, pattern)

    def place(self, name: str) -> str | None:
        return new if (new := self._renamed(name)[0]) in self.shapes else None

    def converts(self, name: str) -> bool:
        return self._renamed(name)[1] is not None

    def stored_rows(self, shapes: Shapes) -> dict[str, list[tuple[str, int]]]:
        """For each matrix that loading cuts from a tensor or joins from several: those, and the row where it starts.

        That row is negative in all but the first of several.
        """
        converters = {pattern: each for each in self._steps[1] for pattern in each.source_patterns}
        found, joined = dict[str, list[tuple[str, int]]](), dict[str, list[tuple[int, str]]]()
        for name in (name for name, shape in shapes.items() if len(shape) == 2 and self.place(name)):
            place, pattern = self._renamed(name)
            step = converters.get(pattern)
            kinds = (
                [(type(each).__name__, getattr(each, "dim", None)) for each in step.operations]
                if step
                else []
            )
            if step and kinds == [("Concatenate", 0)] and "*" not in str(pattern):
                joined.setdefault(place, []).append((step.source_patterns.index(pattern), name))
            elif step and kinds in ([("Chunk", 0)], [("Split", 0)]):
                parts = [place.replace(step.target_patterns[0], each) for each in step.target_patterns]
                starts = itertools.accumulate((self.shapes.get(each, (0,))[0] for each in parts), initial=0)
                found |= {part: [(name, start)] for part, start in zip(parts, starts, strict=False)}
        for place, sources in joined.items():
            names = [name for _, name in sorted(sources)]
            starts = itertools.accumulate((-shapes[name][0] for name in names), initial=0)
            found[place] = list(zip(names, starts, strict=False))
        return found

    def is_transposed(self, name: str) -> bool:
        """Tell whether a stack of experts is marked as having a row for each input."""
        return bool(getattr(self.model.get_submodule(name.rpartition(".")[0]), "is_transposed", False))

    def can_untie(self) -> bool:
        """T5 and its relatives take the setting to say whether to scale their output."""
        with quietly():
            configs = [
                _config_object(with_settings(self._config, {TIE: tied}), self._name) for tied in (True, False)
            ]
        tied, untied = (set(each.to_json_string(use_diff=False).splitlines()) for each in configs)
        alone = tied != untied and all(TIE in line for line in tied ^ untied)
        return alone and TIE not in inspect.getsource(type(self.model).forward)

    def compare(self, shapes: Shapes) -> Misfit:
        import torch

        state = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        keys = {"device_map": "meta", "ignore_mismatched_sizes": True, "use_kernels": False}
        try:
            with quietly():
                config = _config_object(self._config, self._name)
                _, found = type(self.model).from_pretrained(
                    None, config=config, state_dict=state, output_loading_info=True, **keys
                )
        except Exception as error:  # as when some of the experts to stack are missing
            unused = [name for name in shapes if self.place(name) is None]
            return Misfit(unused=unused, failure=f"loading fails ({printable(str(error)[:200])})")
        return Misfit(
            sorted(found["missing_keys"], key=natural_key),
            [name for name in shapes if self._renamed(name)[0] in found["unexpected_keys"]],
            {name: (tuple(held), tuple(wanted)) for name, held, wanted in sorted(found["mismatched_keys"])},
            has_task_head=any(map(TASK_HEAD.match, self.shapes)),
        )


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


def _differing(checkpoint: Checkpoint, ties: Ties) -> list[str]:
    """Name tied tensors that are not the same. Quantised ones cannot be compared, and are taken to be."""
    tensors = {each.name: each for each in checkpoint.tensors if each.dtype in WIDE_FLOATS}
    groups = ([tensors[name] for name in group if name in tensors] for group in ties)
    return next(([g[0].name, each.name] for g in groups for each in g[1:] if not same_bytes(g[0], each)), [])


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
    if not ((pair := _embedding_and_head(checkpoint)) and same_bytes(*pair)):
        return checkpoint
    origin = replace(checkpoint.origin, left_out=(f"{pair[1].name} (tied)", *checkpoint.origin.left_out))
    return replace(checkpoint, tensors=[t for t in checkpoint.tensors if t is not pair[1]], origin=origin)
