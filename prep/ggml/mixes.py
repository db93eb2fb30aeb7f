"""The GGUF variants, and the type that each gives a tensor: the same as `llama-quantize` does."""

from dataclasses import dataclass

from prep.ggml.architectures import Hyperparameters
from prep.ggml.header import TYPE_IDS, TYPES

FLOAT_TYPES = ("F32", "F16", "BF16")
_FOR_OTHER_WIDTHS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
"""What takes a K type's place in rows that are no multiple of 256."""


@dataclass(frozen=True)
class TypeMix:
    base: str
    """The type of most matrices."""
    file_type: int
    """Its number in `general.file_type`."""
    medium: bool = False
    """Whether the value and down projections of half of the blocks get 6 bits."""

    def type_of(self, tensor: str, shape: tuple[int, ...], model: Hyperparameters, is_head: bool) -> str:
        """Choose a tensor's type. `is_head` also holds for a tied embedding."""
        if len(shape) == 1 or "ffn_gate_inp" in tensor:
            return "F32"
        if self.base in FLOAT_TYPES:
            return self.base
        chosen = ("Q8_0" if self.base == "Q8_0" else "Q6_K") if is_head else self._in_block(tensor, model)
        candidates = (chosen, _FOR_OTHER_WIDTHS.get(chosen, "F16"), "F16")
        return next(each for each in candidates if shape[-1] % TYPES[TYPE_IDS[each]].block_values == 0)

    def _in_block(self, tensor: str, model: Hyperparameters) -> str:
        if not tensor.startswith("blk."):
            return self.base
        _, number, kind, _ = tensor.split(".")
        block, depth, is_value = int(number), model["block_count"], kind in ("attn_v", "attn_qkv")
        if model.metadata.get("expert_count") == 8:  # Mixtral, whose attention is a small part of it
            if is_value or kind == "attn_k":
                return "Q8_0"
            if kind == "attn_output" and self.base == "Q4_K":
                return "Q5_K"
        sensitive = not depth // 8 <= block < 7 * depth // 8 or (block - depth // 8) % 3 == 2
        if self.medium and sensitive and (is_value or kind.startswith("ffn_down")):
            return "Q6_K"
        return "Q5_K" if is_value and self.base == "Q4_K" and _is_70b(model) else self.base


def _is_70b(model: Hyperparameters) -> bool:
    name, grouped = model.architecture.name, model["attention.head_count"] != model["attention.head_count_kv"]
    return bool(model["block_count"] == 80 and (name == "qwen2" or (name == "llama" and grouped)))


MIXES = {
    "gguf_bf16": TypeMix("BF16", 32),
    "gguf_f16": TypeMix("F16", 1),
    "gguf_q8_0": TypeMix("Q8_0", 7),
    "gguf_q6_k": TypeMix("Q6_K", 18),
    "gguf_q5_k_m": TypeMix("Q5_K", 17, medium=True),
    "gguf_q4_k_m": TypeMix("Q4_K", 15, medium=True),
    "gguf_q4_0": TypeMix("Q4_0", 2),
}
READERS = "llama.cpp and the programs built on it"
