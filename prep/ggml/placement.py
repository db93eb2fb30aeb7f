"""Where the tensors of transformers lie in a GGUF file, in both directions.

Both sides are rows. A `Placement` pairs a run of them: a whole tensor, one expert of a stack, or half of a fused one.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from prep.core.errors import InputError
from prep.core.threads import spans
from prep.core.untrusted import printable, some
from prep.ggml.architectures import Hyperparameters
from prep.ggml.header import GgufTensor
from prep.ggml.model import GgufModel, find_scales

if TYPE_CHECKING:
    from prep.core.arrays import Array

Shape = tuple[int, ...]

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_OUTER = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
_LAYERS = {
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_output",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_EXPERT_LAYERS = {
    **{f"{x}_proj": (f"ffn_{x}_exps",) for x in ("gate", "up", "down")},
    "w1": ("ffn_gate_exps",),
    "w3": ("ffn_up_exps",),
    "w2": ("ffn_down_exps",),
    "gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
}
_NAME = re.compile(
    r"(?:model\.|language_model\.)*(?:layers\.(?P<block>[0-9]{1,9})\.)?"
    r"(?P<experts>(?:mlp|block_sparse_moe)\.experts\.(?:(?P<expert>[0-9]{1,9})\.)?)?"
    r"(?P<layer>.*?)(?:\.(?P<suffix>weight|bias))?",
    re.DOTALL,
)
UNUSED = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq")
"""Gemma 3's image encoder, and a table that old releases of transformers saved."""


@dataclass(frozen=True, slots=True)
class Placement:
    weight: str
    """Its name in transformers."""
    weight_row: int
    tensor: str
    """Its name in GGUF."""
    tensor_row: int
    rows: int
    width: int
    """A vector has a row for each value."""
    head_size: int = 0
    """If the halves of each head are interleaved in the file: the rows of a head."""
    offset: float = 0
    factor: float = 1
    """The file holds `(value + offset) * factor`."""

    def reordered(self, rows: Array, back: bool = False) -> Array:
        """Put whole heads, as values or as blocks, into the file's order of rows, or `back` into transformers'."""
        if not self.head_size:
            return rows
        halves = (self.head_size // 2, 2) if back else (2, self.head_size // 2)
        return rows.reshape(-1, *halves, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)

    def scaled(self, rows: Array) -> Array:
        return (rows + self.offset) * self.factor if self.changes_values else rows

    def to_transformers(self, rows: Array) -> Array:
        return self.reordered(rows / self.factor - self.offset if self.changes_values else rows, back=True)

    @property
    def changes_values(self) -> bool:
        return bool(self.offset) or self.factor != 1


def tensor_shapes(model: Hyperparameters) -> dict[str, Shape]:
    """List the weights of a model's GGUF file in numpy's order of dimensions, with the head even if it is tied."""
    width, table = model["embedding_length"], (model["vocab_size"], model["embedding_length"])
    block = dict(_block_shapes(model))
    return {
        EMBEDDING: table,
        **{f"blk.{n}.{name}": shape for n in range(model["block_count"]) for name, shape in block.items()},
        "output_norm.weight": (width,),
        HEAD: table,
    }


def _block_shapes(model: Hyperparameters) -> Iterator[tuple[str, Shape]]:
    architecture, width, inner = model.architecture, model["embedding_length"], model["feed_forward_length"]
    head_size = model["attention.key_length"]
    queries, keys = (head_size * model[f"attention.head_count{kind}"] for kind in ("", "_kv"))

    def feed_forward(inner: int, ending: str = "", *stack: int) -> dict[str, Shape]:
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return {f"ffn_{name}{ending}": (*stack, *shape) for name, shape in shapes.items()}

    layers: dict[str, Shape] = {
        name: (head_size if module.startswith("self_attn") else width,)
        for module, name in architecture.norms.items()
    }
    if architecture.fuses:
        layers |= {"attn_qkv": (queries + 2 * keys, width), "attn_output": (width, queries)}
        layers |= {"ffn_up": (2 * inner, width), "ffn_down": (width, inner)}
    else:
        layers |= {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
        layers |= {"attn_output": (width, queries)} | (
            {} if architecture.has_experts else feed_forward(inner)
        )
    if experts := model.metadata.get("expert_count"):
        layers["ffn_gate_inp"] = (experts, width)
        layers |= feed_forward(model.metadata.get("expert_feed_forward_length", inner), "_exps", experts)
    if shared := model.metadata.get("expert_shared_feed_forward_length"):
        layers |= {"ffn_gate_inp_shexp": (width,)} | feed_forward(shared, "_shexp")
    biased = {name for key, names in architecture.biases.items() if model.config.get(key) for name in names}
    for name, shape in layers.items():
        yield f"{name}.weight", shape
        if name in biased:
            yield f"{name}.bias", shape[:1]


class Placements:
    """Finds the place of any weight of one model, whether its experts are separate or stacked."""

    def __init__(self, model: Hyperparameters) -> None:
        self.model, self.shapes = model, tensor_shapes(model)
        self._layers = {**_LAYERS, **model.architecture.norms}

    def of(self, weight: str, shape: Shape) -> list[Placement]:
        """Place a weight's rows, in their order. The list is empty if the file has no place for that name and shape."""
        match = _NAME.fullmatch(weight)
        assert match
        block, layer, suffix = match["block"], match["layer"], match["suffix"]
        if match["experts"]:
            names = [f"blk.{block}.{each}.{suffix or 'weight'}" for each in _EXPERT_LAYERS.get(layer, ())]
            return self._of_experts(weight, shape, names, match["expert"])
        name = f"blk.{block}.{self._layers.get(layer)}.{suffix}" if block else f"{_OUTER.get(layer)}.{suffix}"
        if not (expected := self.shapes.get(name)) or shape not in (expected, (1, *expected)):
            return []
        architecture, kind = self.model.architecture, name.split(".")[-2]
        interleaved = architecture.interleaves and kind in ("attn_q", "attn_k")
        last_of_queries = "attn_q_norm" if "attn_q_norm" in architecture.norms.values() else "attn_q"
        return [
            Placement(
                *(weight, 0, name, 0, expected[0], math.prod(expected[1:])),
                head_size=self.model["attention.key_length"] if interleaved else 0,
                offset=architecture.norm_offset if kind.endswith("norm") else 0,
                factor=self.model.query_factor if kind == last_of_queries else 1,
            )
        ]

    def _of_experts(self, weight: str, shape: Shape, names: list[str], expert: str | None) -> list[Placement]:
        if not names or names[0] not in self.shapes:
            return []
        count, rows, width = self.shapes[names[0]]
        experts = range(int(expert), min(int(expert) + 1, count)) if expert else range(count)
        if shape != (*([] if expert else [count]), rows * len(names), width):
            return []
        places = [(name, number * rows) for number in experts for name in names]
        return [Placement(weight, n * rows, *place, rows, width) for n, place in enumerate(places)]

    def by_tensor(self, weights: Mapping[str, Shape], shown: str) -> dict[str, list[Placement]]:
        """Fill the file's tensors with weights. Raise unless each weight has a place, and each place a weight."""
        placed = {name: self.of(name, shape) for name, shape in weights.items() if not UNUSED.fullmatch(name)}
        if strays := [f"{name} {list(weights[name])}" for name, each in placed.items() if not each]:
            raise InputError(
                f"With the config of {shown}, llama.cpp's {self.model.architecture.name} has no place for "
                f"{some(strays)}."
            )
        found = defaultdict(list)
        for each in sorted(
            (each for own in placed.values() for each in own), key=lambda each: each.tensor_row
        ):
            found[each.tensor].append(each)
        shapes = dict(self.shapes)
        if self.model.config.get("tie_word_embeddings"):
            found[EMBEDDING] = found[EMBEDDING] or [replace(each, tensor=EMBEDDING) for each in found[HEAD]]
            found[HEAD] = [replace(each, tensor=HEAD) for each in found[EMBEDDING]]
            if self.model.architecture.name != "qwen2moe":  # for which llama.cpp requires a head
                del shapes[HEAD]
        if lacking := [name for name, shape in shapes.items() if not _fills(found[name], shape)]:
            raise InputError(f"{shown} lacks the weights for {some(lacking)}, or has them twice.")
        return {name: found[name] for name in shapes}


def _fills(placements: Sequence[Placement], shape: Shape) -> bool:
    distinct = len({each.tensor_row for each in placements}) == len(placements)
    return distinct and sum(each.rows * each.width for each in placements) == math.prod(shape)


class GgufWeights:
    """Reads a GGUF model's tensors under the names, and in the layout, of transformers."""

    def __init__(self, file: GgufModel, model: Hyperparameters) -> None:
        """`model` comes from the config of the file's source. Raise if the file is of another architecture."""
        self.placements, self.shown = Placements(model), file.inputs[0].path
        self.tensors = {tensor.name: tensor for tensor in file.tensors}
        if (stated := file.metadata.get("general.architecture")) != model.architecture.name:
            raise InputError(
                f"{self.shown} has the architecture {printable(str(stated))}, not {model.architecture.name}."
            )
        scales = find_scales(file)
        scaled = dict.fromkeys(scales.tensors, "has a separate scale, which only gguf_extract applies")
        for name, why in (file.refused | scales.unclear | scaled).items():
            raise InputError(f"{printable(name)} in {self.shown} {why}.")
        self._metadata = file.metadata

    def other_settings(self) -> list[str]:
        """Describe where llama.cpp would run the file with other settings than the config's."""
        model, name = self.placements.model, self.placements.model.architecture.name
        stated = {key.removeprefix(f"{name}."): value for key, value in self._metadata.items()}
        unscaled = {"rope.scaling.factor": 1.0, "rope.scaling.attn_factor": 1.0}
        ours, theirs = unscaled | dict(model.metadata), unscaled | stated
        # Other converters state another context, drop Gemma 3's padding tokens, and give Phi-3 an unused window.
        free = {"context_length", "vocab_size", *(["attention.sliding_window"] if name == "phi3" else [])}
        return [
            f"{key} is {theirs[key]!r}, not {value!r}"
            for key, value in ours.items()
            if key in theirs and key not in free and not _same(theirs[key], value)
        ] + [
            f"{each} has other values" if each in self.tensors else f"it lacks {each}"
            for each, factors in model.rope_factors.items()
            if not self._holds(each, factors)
        ]

    def _holds(self, name: str, values: Sequence[float]) -> bool:
        if name not in self.tensors or self.tensors[name].size != len(values):
            return False
        stored = self.rows(Placement(name, 0, name, 0, len(values), 1), 0, len(values)).ravel()
        return all(math.isclose(*pair, rel_tol=1e-4) for pair in zip(stored, values, strict=True))

    def find(self, weight: str, shape: Shape) -> list[Placement]:
        """Place a weight's rows in this file, a tied head in the embedding. The list is empty if it is not there."""
        found = self.placements.of(weight, shape)
        if found and found[0].tensor == HEAD and HEAD not in self.tensors:
            found = [replace(found[0], tensor=EMBEDDING)]
        names = {each.tensor for each in found}
        fits = (name in self.tensors and self._has_shape(self.tensors[name]) for name in names)
        return found if all(fits) else []

    def _has_shape(self, tensor: GgufTensor) -> bool:
        expected = self.placements.shapes[tensor.name]
        return tensor.dimensions[::-1] in (expected, (1, *expected))

    def rows(self, placement: Placement, start: int, stop: int) -> Array:
        """Decode some of a placement's rows, which are whole heads, as transformers has them."""
        from prep.ggml.decode import decoder

        tensor = self.tensors[placement.tensor]
        row_bytes = tensor.bytes * placement.width // tensor.size
        data = tensor.file.read(
            tensor.start + (placement.tensor_row + start) * row_bytes, (stop - start) * row_bytes
        )
        values = decoder(tensor.type_id, tensor.big_endian)(data)
        return placement.to_transformers(values.reshape(-1, placement.width))

    def read(self, weight: str, shape: Shape) -> Array:
        """Return a whole weight in float32."""
        import numpy as np

        if not (placements := self.find(weight, shape)):
            raise InputError(
                f"{self.shown} has no tensor for {printable(weight)} of the shape {list(shape)}."
            )
        values = np.empty((sum(each.rows for each in placements), placements[0].width), np.float32)
        for each in placements:
            for start, stop in row_spans(each):
                values[each.weight_row + start : each.weight_row + stop] = self.rows(each, start, stop)
        return values.reshape(shape)


def _same(stated: object, value: object) -> bool:
    if isinstance(stated, float) and isinstance(value, float):
        return math.isclose(stated, value, rel_tol=1e-6)
    return stated == value


_SPAN_VALUES = 1 << 18


def row_spans(placement: Placement) -> list[tuple[int, int]]:
    """Cut a placement's rows into ranges that fit the cache and hold whole heads. A vector stays whole."""
    multiple = placement.rows if placement.width == 1 else placement.head_size or 1
    return spans(placement.rows, _SPAN_VALUES // placement.width, multiple)
