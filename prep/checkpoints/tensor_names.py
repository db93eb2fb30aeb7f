"""What a tensor's name says: a training wrapper's prefix, an adapter's factor, or the weight that a scale is for."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence

from prep.checkpoints.header import BITS, S
from prep.core.names import printable

_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
"""torch.compile, activation checkpointing and FSDP may wrap each block, so these occur anywhere in a name."""
_PARALLEL = "module."


def stripper(strip: str) -> Callable[[str], str]:
    """Return the function that removes a prefix. A wrapper's name in it is removed wherever it occurs."""
    prefix = _WRAPPERS.sub("", strip)
    if prefix == strip:
        return lambda name: name.removeprefix(prefix)
    return lambda name: _WRAPPERS.sub("", name).removeprefix(prefix)


def lacking_prefix(names: Collection[str], strip: str) -> tuple[str, ...]:
    """List the names that lie outside a prefix, as they are once `stripper` has seen them."""
    prefix, rename = _WRAPPERS.sub("", strip), stripper(strip)
    return tuple(rename(name) for name in names if not _WRAPPERS.sub("", name).startswith(prefix))


def wrapper_prefix(names: Collection[str]) -> str:
    """Return the `strip` for what DistributedDataParallel, torch.compile or the like added to these names."""
    wrapper = next(
        (found[0] for name in names if "._" in f".{name}" and (found := _WRAPPERS.search(name))), ""
    )
    names = [name for name in names if name != "n_averaged"]  # torch's AveragedModel keeps it beside `module`
    parallel = bool(names) and all(_WRAPPERS.sub("", name).startswith(_PARALLEL) for name in names)
    return _PARALLEL * parallel + wrapper


def wrapper_problem(names: Collection[str]) -> str | None:
    if not (strip := wrapper_prefix(names)):
        return None
    example = next(name for name in names if stripper(strip)(name) != name)
    return (
        f"Names such as {printable(example)} carry the prefix of a training wrapper, "
        f"so a plain model will not find its weights. Remove it with strip={strip}"
    )


_ADAPTER = re.compile(
    r"(?P<layer>.*?)[._](?:lora[._](?:A|B|a|b|down|up|mid|embedding_[AB]|magnitude_vector|linear_layer)"
    r"|hada_[wt]\d|lokr_[wt]\d|ia3_l|oft_(?:R|blocks|diag)|boft_[Rs]|vera_lambda_[bd]|dora_scale)(?:[._].*)?"
)


def is_adapter_tensor(name: str) -> bool:
    return _ADAPTER.fullmatch(f".{name}") is not None


def unattached_adapter_tensors(names: Iterable[str], among: Collection[str]) -> list[str]:
    """List the adapter tensors among `names`, except those of a model that was saved with its adapter wrapped in."""
    return [
        name
        for name in names
        if (found := _ADAPTER.fullmatch(name)) and f"{found['layer']}.base_layer.weight" not in among
    ]


_OF_LAYER = re.compile(
    r"(.*\.|)(?:weight(?:_scale(?:_inv|_2)?|_zero_point|_shape|_packed|_g_idx|_global_scale)?"
    r"|weight\.(?:_data|_scale|_shift|absmax|quant_map|nested_\w+|quant_state\.\w+)|weight_format|SCB"
    r"|comfy_quant|scale_weight|scale_input|input_scale|output_scale|qweight|qzeros|scales|biases|g_idx)"
)
_SCALE_WORD = re.compile(r"scale|zero_point")
_OF_TENSOR = re.compile(r"(.+?)(?:_scale_inv|_scale|_scales|_blocks)")


def _weight_of(name: str, quantised: set[str]) -> str:
    # Beside quantised codes, any tensor with `scale` or `zero_point` in its name belongs to them.
    module, dot, leaf = name.rpartition(".")
    if quantised and name not in quantised and _SCALE_WORD.search(leaf):
        fused = (module + dot + leaf[:at] for at, char in enumerate(leaf) if char == "_")
        if owner := next(
            (each for each in (*fused, f"{module}{dot}weight", module) if each in quantised), None
        ):
            return _by_name(owner)
    return _by_name(name)


def _by_name(name: str) -> str:
    if found := _OF_LAYER.fullmatch(name):
        return f"{found[1]}weight"
    return found[1] if (found := _OF_TENSOR.fullmatch(name)) else name


def weight_groups(specs: Sequence[S]) -> dict[str, list[S]]:
    """Group each weight with its scales and its marker, under the weight's name."""
    quantised = {
        spec.name
        for spec in specs
        if BITS[spec.dtype] <= 8 and not _SCALE_WORD.search(spec.name.rpartition(".")[2])
    }
    groups: dict[str, list[S]] = {}
    for spec in specs:
        groups.setdefault(_weight_of(spec.name, quantised), []).append(spec)
    return groups
