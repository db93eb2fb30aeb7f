"""Matches the tensors of the checkpoints to average, and gives each checkpoint its share."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prep.checkpoints.architectures import TASK_HEAD, Config
from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.header import WIDE_FLOATS, Spec, Tensor, same_bytes
from prep.checkpoints.model import VOCABULARY, Model, find_companions
from prep.checkpoints.names import SUFFIX, is_adapter_tensor
from prep.checkpoints.tokenizer_files import content, id_difference
from prep.core.errors import InputError
from prep.core.untrusted import printable, some

_COUNTER = re.compile(r"(.*\.)?(num_batches_tracked|n_averaged)")
_WITHOUT_EFFECT = re.compile(
    r"_.*|.*(_version|dtype|_token_id|dropout|pdrop)|use_cache|initializer_range|tie_word_embeddings|architectures"
)
"""The keys of a config in which the inputs may differ without a word."""
_NESTED = "text_config", "rope_scaling", "rope_parameters"


@dataclass(slots=True, unsafe_hash=True)
class Mean(Spec):
    terms: tuple[Tensor, ...]
    """One from each checkpoint. Unless they are floats, they must be equal. A counter has only the largest."""


FROM_BASE = ("task_arithmetic", "ties", "dare_ties")
"""The methods that merge the inputs' differences from a base model, which is then each tensor's last term."""
METHODS = ("mean", "slerp", *FROM_BASE)


@dataclass(frozen=True)
class ModelMerge:
    method: str
    weights: Sequence[float]
    """One for each input, and none for the base."""
    density: float = 1.0
    seed: int = 0

    @property
    def shares(self) -> list[float]:
        """The weights, divided by their sum unless they are factors on differences."""
        total = 1.0 if self.method in FROM_BASE else math.fsum(self.weights)
        return [weight / total for weight in self.weights]


def check_tokens(models: Sequence[Model]) -> None:
    """Raise if a token has another id in one model than in another, since each row would then be mixed with others."""
    found = [
        (model, model.companions.files or find_companions(model.checkpoints[0].folder).files)
        for model in models
    ]
    for folder in dict.fromkeys(path.rpartition("/")[0] for _, files in found for path in files):
        held = [
            (m, {p.rpartition("/")[2]: b for p, b in files.items() if p.rpartition("/")[0] == folder})
            for m, files in found
        ]
        held = [(model, files) for model, files in held if any(map(VOCABULARY.fullmatch, files))]
        for model, files in held[1:]:
            if difference := id_difference(held[0][1], files):
                raise InputError(
                    f"{held[0][0].shown} and {model.shown} have different token ids: {difference}.\n"
                    "If each row means the same in all inputs, choose the result's tokenizer with tokenizer=FOLDER."
                )


def check_labels(models: Sequence[Model]) -> None:
    """Raise if classifiers number their labels differently, or if adapters that differ lie beside the models."""
    named = [
        (each, labels)
        for each in models
        if not each.is_pipeline and isinstance(labels := each.only.read_config().get("id2label"), dict)
    ]
    named = [
        (each, labels)
        for each, labels in named
        if labels.get("0") != "LABEL_0" and any(TASK_HEAD.match(t.name) for t in each.only.tensors)
    ]
    for model, labels in named[1:]:
        if labels != named[0][1]:
            raise InputError(
                f"{named[0][0].shown} and {model.shown} differ in id2label, so their heads cannot be averaged."
            )
    adapters = [model.companions.files.get(f"adapter_model{SUFFIX}") for model in models]
    if any(adapters) and not (all(adapters) and len({content(each) for each in adapters if each}) == 1):
        raise InputError(
            f"The LoRA adapter {next(filter(None, adapters)).shown} goes with one input, "
            "and not with all.\nMerge each into its model first, with task=convert lora=FOLDER."
        )


def other_settings(main: Model, models: Sequence[Model]) -> list[str]:
    """Describe the settings, such as RoPE's, in which an input differs from the one whose config the result gets."""

    def flat(config: Config) -> dict[str, Any]:
        found = {key: value for key, value in config.items() if not isinstance(value, dict)}
        for inner in (value for key, value in config.items() if key in _NESTED and isinstance(value, dict)):
            found |= flat(inner)
        if "rope_theta" in found:  # transformers 4 names no type if there is no scaling
            found.setdefault("rope_type", found.pop("type", "default"))
        return found

    ours, *others = (flat({} if each.is_pipeline else each.only.read_config()) for each in (main, *models))
    differing = {
        key: theirs[key]
        for theirs in others
        for key in ours
        if theirs.get(key, ours[key]) != ours[key] and not _WITHOUT_EFFECT.fullmatch(key)
    }
    listed = some(
        f"{key}={str(ours[key])[:40]} and not {str(other)[:40]}" for key, other in differing.items()
    )
    return [f"The inputs' configs differ, and the result has {listed}."] if differing else []


def match_tensors(checkpoints: Sequence[Checkpoint]) -> list[Mean]:
    """Pair the tensors by name. Raise if the checkpoints differ in names, shapes or kinds of type."""
    first, tables = checkpoints[0], [{t.name: t for t in each.tensors} for each in checkpoints]
    if not first.tensors:
        raise InputError(f"{first.shown} holds no tensors.")
    for other, table in zip(checkpoints, tables, strict=True):
        lacks = [
            f"{one.shown} lacks {some(missing)}, which {another.shown} has."
            for one, own, another in ((other, table, first), (first, tables[0], other))
            if (missing := [tensor.name for tensor in another.tensors if tensor.name not in own])
        ]
        if lacks:
            raise InputError("\n".join([*lacks, "Only checkpoints with the same tensors can be averaged."]))
    return [_mean(tuple(table[name] for table in tables), checkpoints) for name in tables[0]]


def _mean(terms: tuple[Tensor, ...], checkpoints: Sequence[Checkpoint]) -> Mean:
    first, types = terms[0], {term.dtype for term in terms}
    for term, checkpoint in zip(terms, checkpoints, strict=True):
        both_floats = term.dtype in WIDE_FLOATS and first.dtype in WIDE_FLOATS
        if term.shape != first.shape or not (both_floats or term.dtype == first.dtype):
            raise InputError(
                f"{printable(first.name)} is {first.dtype} {list(first.shape)} in {checkpoints[0].shown} and "
                f"{term.dtype} {list(term.shape)} in {checkpoint.shown}, so it cannot be averaged."
            )
    if is_adapter_tensor(first.name) and not all(same_bytes(first, term) for term in terms[1:]):
        raise InputError(
            f"{printable(first.name)} is a factor of a LoRA adapter, and the mean of factors is not the mean of their "
            "updates.\nMerge the exact mean into the base model, as in task=convert lora=A,B lora_scale=0.5."
        )
    if _COUNTER.fullmatch(first.name) and first.dtype in ("I64", "I32") and first.size == 1:
        terms = (max(terms, key=lambda term: int.from_bytes(term.read(), "little", signed=True)),)
    dtype = first.dtype if len(types) == 1 else "F64" if "F64" in types else "F32"
    return Mean(first.name, dtype, first.shape, terms)


def ema_weights(decay: float, count: int) -> list[float]:
    """Weigh checkpoints, oldest first, as `ema = decay * ema + (1 - decay) * next` does from the first on."""
    weights = [1.0]
    for _ in range(count - 1):  # not `**`, whose last bit depends on the C library
        weights = [*(decay * weight for weight in weights), 1 - decay]
    return weights


def scaled_down(weights: Sequence[float]) -> list[float]:
    """Scale weights by a power of two, which is exact, to a sum below 1, so that a weighted sum cannot overflow."""
    exponent = math.frexp(max(weights))[1] + len(weights).bit_length()
    return [math.ldexp(weight, -exponent) for weight in weights]
