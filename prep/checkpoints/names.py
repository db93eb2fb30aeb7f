"""What names say: those of a checkpoint's files, as trainers and loaders spell them, and those of its tensors."""

import glob
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from prep.checkpoints.header import BITS, S
from prep.core.untrusted import printable

SUFFIX = ".safetensors"
INDEX = ".safetensors.index.json"
SHARD = re.compile(r"(.+)-([0-9]{5})-of-([0-9]{5,6})\.safetensors")
STANDARD_STEMS = ("model", "diffusion_pytorch_model")
"""What `from_pretrained` looks for. With `variant="fp16"` it looks for `model.fp16`."""

_VARIANT_STEM = re.compile(rf"((?:.*/)?(?:{'|'.join(STANDARD_STEMS)}))\.(\w+)")
_VARIANT_INDEX = re.compile(r"(.+)\.safetensors\.(?:index\.(\w+)|(\w+)\.index)\.json")
_OLD_VARIANT_SHARD = re.compile(r"(.+)-[0-9]{5}-of-[0-9]{5}\.(\w+)\.safetensors")
_MOST_MMGP_SHARDS = 9


def is_index(name: str) -> bool:
    return name.endswith(INDEX) or _VARIANT_INDEX.fullmatch(name) is not None


def stem_of(name: str) -> str:
    """Return the name that a file, its shards and their index share, with any diffusers variant."""
    if shard := SHARD.fullmatch(name):
        return shard[1]
    if found := _VARIANT_INDEX.fullmatch(name) or _OLD_VARIANT_SHARD.fullmatch(name):
        return ".".join(filter(None, found.groups()))
    return name.removesuffix(INDEX) if name.endswith(INDEX) else PurePosixPath(name).stem


def without_variant(stem: str) -> str:
    return found[1] if (found := _VARIANT_STEM.fullmatch(stem)) else stem


def is_standard(stem: str) -> bool:
    """Tell whether `from_pretrained` would load a checkpoint of this stem."""
    return without_variant(stem).rpartition("/")[2] in STANDARD_STEMS


def index_name(stem: str) -> str:
    found = _VARIANT_STEM.fullmatch(stem)
    return f"{found[1]}{SUFFIX}.index.{found[2]}.json" if found else stem + INDEX


def shard_names(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05d}-of-{count:05d}{SUFFIX}" for number in range(1, count + 1)]


def shard_patterns(stem: str) -> list[str]:
    """List globs for all that a loader would take for this set's files."""
    return [f"{glob.escape(stem)}-[0-9]*-of-[0-9]*{SUFFIX}", glob.escape(index_name(stem))]


def mmgp_warnings(paths: Iterable[str]) -> Iterator[str]:
    """Describe the shard names that mmgp cannot follow. It ignores the index and rewrites the name."""
    for name in (PurePosixPath(path).name for path in paths):
        if "-of-" not in name or not name.endswith(SUFFIX):
            continue
        shard = SHARD.fullmatch(name)
        if not shard:
            why = "it takes any name with -of- for a shard. Choose another name"
        elif "-" in shard[1]:
            why = "a hyphen in the stem hides the shard's number. Choose another name"
        elif int(shard[3]) > _MOST_MMGP_SHARDS:
            why = f"it finds only the first {_MOST_MMGP_SHARDS} shards. Choose a larger shard_size"
        else:
            continue
        yield f"mmgp (WanGP) cannot load {printable(stem_of(name))}: {why} if the files are for WanGP."


TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pth.tar")
DCP_METADATA = ".metadata"
DCP_SUFFIX = ".distcp"

_TORCH_INDEX = re.compile(r"(.+)\.(?:bin|pt|pth)\.index(\.\w+)?\.json")
_TORCH_SHARD = re.compile(r"(.+)-[0-9]{5}-of-([0-9]{5})((\.\w+)?\.(?:bin|pt|pth))")
_NO_WEIGHTS = re.compile(r"(optimizer|scheduler|scaler|training_args|rng_state|random_states)(_\d+)?\.\w+")


def is_torch_index(name: str) -> bool:
    return _TORCH_INDEX.fullmatch(name) is not None


def is_dcp_file(name: str) -> bool:
    return name == DCP_METADATA or name.endswith(DCP_SUFFIX)


def torch_shards(name: str) -> list[str]:
    """List the files of the numbered set that a file belongs to, or else the file alone."""
    if not (shard := _TORCH_SHARD.fullmatch(name)):
        return [name]
    numbers = range(1, int(shard[2]) + 1)
    return sorted({name, *(f"{shard[1]}-{number:05d}-of-{shard[2]}{shard[3]}" for number in numbers)})


def torch_stem(name: str) -> str:
    """Return the stem for the safetensors of a file, its shards or their index. `pytorch_model` becomes `model`."""
    if index := _TORCH_INDEX.fullmatch(name):
        stem = index[1] + (index[2] or "")
    elif shard := _TORCH_SHARD.fullmatch(name):
        stem = shard[1] + (shard[4] or "")
    else:
        stem = name.removesuffix(".tar").rpartition(".")[0] or name
    return re.sub(r"^pytorch_model(?=$|\.)", "model", stem)


def torch_sets(names: Sequence[str]) -> dict[str, str]:
    """Return the file that stands for each torch.save checkpoint among a folder's files, by stem."""
    visible = [name for name in names if not name.startswith(".") and not _NO_WEIGHTS.fullmatch(name)]
    files = [name for name in visible if name.endswith(TORCH_SUFFIXES)]
    # Later entries win: a whole file over an index, and an index over a shard.
    ordered = [*files, *filter(is_torch_index, visible), *(n for n in files if not _TORCH_SHARD.fullmatch(n))]
    return {torch_stem(name): name for name in ordered}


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
