"""The corrections of shard, merge, split, convert and average.

A test that raises, as on a file or a source that is out of reach, counts as "may be affected".
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from prep.checkpoints.architectures import (
    DECODERS,
    Shape,
    float32_rule,
    needs_float32_in_any_model,
    tables_among,
)
from prep.checkpoints.averaging import check_labels, check_tokens
from prep.checkpoints.configs import is_comfy, passes_for_plain, stated_dtype, without_quantization
from prep.checkpoints.fitting import fitted
from prep.checkpoints.folders import Blob, StoreFolder, read_json
from prep.checkpoints.header import BITS, WIDE_FLOATS, Metadata, Tensor, misread_by_mmgp, read_header
from prep.checkpoints.model import Model, find_companions, has_own_name, open_model
from prep.checkpoints.names import (
    INDEX,
    SUFFIX,
    TORCH_SUFFIXES,
    index_name,
    is_index,
    is_standard,
    stem_of,
    unattached_adapter_tensors,
    weight_groups,
)
from prep.checkpoints.readers.states import find_part, has_rank
from prep.checkpoints.tokenizer_files import content
from prep.core.signatures import misread_by_loaders
from prep.engine.lineage import Correction, all_files, may_be
from prep.engine.manifest import Manifest, manifests_in, portable
from prep.quant.adapters.config import files_beside, header_settings
from prep.quant.layers import outside_language_model, unquantisable
from prep.quant.loaders import BY_REQUEST, rearranged
from prep.quant.variants import VARIANTS

Found = Sequence[str] | None

_ONCE_COPIED = re.compile(r".*\.(json|txt|model|jinja|tiktoken|py|spm|bpe|safetensors)|LICENSE.*")
_CASTS = {"bf16": "BF16", "fp16": "F16"}
_READS_ITS_WEIGHTS = re.compile(
    r"falcon(_mamba)?$|gpt_bigcode|kosmos-2$|mamba|modernbert|nanochat|pix2struct|recurrent_gemma|rwkv|\w*t5$|udop|xlstm"
)
_EXPERTS_NOT_MISREAD = {
    "quantised": ("fp8_dynamic", "fp8_block", "w4a16", "mxfp4a16"),
    "left": ("fp8_dynamic", "fp8_block"),
    "stacked": (),
}
_READS_SUBFOLDERS = ("modules.json", "model_index.json", "processor_config.json")
_SCALE = re.compile(r"(weight|input|pre_quant|\b[kv])_scale|scale_(weight|inv)|_proj_scale|zero_point|g_idx")


def _headers(manifest: Manifest) -> Iterator[tuple[str, Metadata, list[Tensor]]]:
    for entry in manifest.files:
        if entry.path.endswith(SUFFIX):
            yield entry.path, *read_header(Blob.of(manifest.folder / entry.path))


def _config(manifest: Manifest) -> dict[str, Any]:
    path = manifest.folder / "config.json"
    return dict(read_json(Blob.of(path))) if path.is_file() else {}


def _here(location: str, manifest: Manifest) -> Path:
    """Return where an input is now: at the same place in a moved project, or else in its old place."""
    moved = Path(portable(location, manifest.cwd)).absolute()
    return moved if moved.exists() else Path(location).absolute()


def _source(location: str, manifest: Manifest) -> Model:
    return open_model(str(_here(location, manifest)))


def _copies(manifest: Manifest) -> dict[Path, list[str]]:
    """List the files that were copied beside the weights, by the folder of their model."""
    in_subfolder = manifest.task == "split" or manifest.settings.get("save_as") == "model"
    found: dict[Path, list[str]] = {}
    for entry in manifest.files:
        if not ((entry.path.endswith(SUFFIX) and entry.info) or is_index(entry.path)):
            top, _, rest = entry.path.partition("/") if in_subfolder else ("", "", entry.path)
            found.setdefault(manifest.folder / top, []).append(rest)
    return found


def _uncopied(manifest: Manifest) -> list[str]:
    """List the model's own files that are in the source's folder, if that is here, and not among the inputs."""
    read = {_here(each.path, manifest) for each in manifest.inputs} if _copies(manifest) else set()
    roots = [path.parent for path in read if path.name == "config.json" and path.is_file()]
    root = min(roots, key=lambda each: len(each.parts), default=None)
    return (
        [path for path in find_companions(StoreFolder(root)).files if root / path not in read] if root else []
    )


def _misordered(manifest: Manifest) -> Found:
    return [path for path, _, tensors in _headers(manifest) if misread_by_mmgp(tensors)]


def _misnamed_index(manifest: Manifest) -> Found:
    paths = (entry.path for entry in manifest.files if entry.path.endswith(INDEX))
    return [path for path in paths if index_name(path.removesuffix(INDEX)) != path]


def _scales_apart(manifest: Manifest) -> Found:
    file_of = {tensor: path for path, _, tensors in _headers(manifest) for tensor in tensors}
    groups = ({file_of[tensor] for tensor in group} for group in weight_groups(list(file_of)).values())
    return sorted({path for paths in groups if len(paths) > 1 for path in paths})


def _without_subfolders(manifest: Manifest) -> Found:
    declared = any(entry.path.endswith(_READS_SUBFOLDERS) for entry in manifest.files)
    return may_be(declared or any("/" in path for path in _uncopied(manifest)))


def _without_listed_layers(manifest: Manifest) -> Found:
    """Scaled codes that neither a config nor markers describe may have been described by that list."""
    return may_be(
        "quantization_config" not in _config(manifest)
        and any(
            not is_comfy(tensors, metadata)
            and any(
                len(g) > 1 and min(BITS[t.dtype] for t in g) <= 8 for g in weight_groups(tensors).values()
            )
            for _, metadata, tensors in _headers(manifest)
        )
    )


def _passing_for_plain(manifest: Manifest) -> Found:
    found = []
    for path in (entry.path for entry in manifest.files if entry.path.endswith(SUFFIX)):
        beside = {each.name: Blob.of(each) for each in (manifest.folder / path).parent.glob("*config.json")}
        metadata, tensors = read_header(Blob.of(manifest.folder / path)) if beside else ({}, [])
        found += [path] * passes_for_plain(path, tensors, metadata, beside)
    return found


def _with_adapter(manifest: Manifest) -> Found:
    headers = _headers(manifest) if len(manifest.settings["input"]) > 1 else ()
    names = {t.name for _, _, tensors in headers for t in tensors if not t.name.endswith(".alpha")}
    return may_be(0 < len(unattached_adapter_tensors(names, names)) < len(names))


def _below_float32(manifest: Manifest) -> Found:
    items = manifest.settings["input"] if manifest.task == "merge" else ()
    cast = manifest.stats.get("variant") == "bf16" or any(item["cast"] in ("BF16", "F16") for item in items)
    tensors = (t for _, _, each in (_headers(manifest) if cast else ()) for t in each if BITS[t.dtype] == 16)
    needs_float32 = float32_rule(_config(manifest))
    return may_be(any(needs_float32(tensor.name) for tensor in tensors))


def _with_stale_config(manifest: Manifest) -> Found:
    config = _config(manifest) if any(entry.path == "config.json" for entry in manifest.files) else {}
    return ["config.json"] * (without_quantization(config) != config or config.get("expert_dtype") == "fp4")


def _wrongly_dequantised(manifest: Manifest) -> Found:
    """Weights that were not known to be quantised kept their scales, beyond the one of each layer quantised anew."""
    scales = sum(bool(_SCALE.search(t.name)) for _, _, tensors in _headers(manifest) for t in tensors)
    return may_be(manifest.stats.get("dequantised") or scales > manifest.stats.get("quantised", 0))


def _with_private_files(manifest: Manifest) -> Found:
    found = []
    for root, paths in _copies(manifest).items():
        if doubtful := [path for path in paths if not has_own_name(path)]:
            if not all((root / path).is_file() for path in doubtful):
                return None
            own = find_companions(StoreFolder(root)).files
            found += [str((root / path).relative_to(manifest.folder)) for path in doubtful if path not in own]
    return found


def _without_notices(manifest: Manifest) -> Found:
    return may_be(any(not _ONCE_COPIED.fullmatch(os.path.basename(path)) for path in _uncopied(manifest)))


def _in_another_encoding(manifest: Manifest) -> Found:
    if any(
        each.path.startswith("hf://") for each in manifest.inputs
    ):  # the hub's files are copied as they are
        return []
    texts = (entry.path for entry in manifest.files if entry.path.endswith((".json", ".jinja")))
    files = {path: Blob.of(file) for path in texts if (file := manifest.store.stat(path))}
    return [path for path, blob in files.items() if misread_by_loaders(path, blob.peek(0, 4))]


def _of_one_rank(manifest: Manifest) -> Found:
    paths = (_here(each.path, manifest) for each in manifest.inputs if has_rank(each.path))
    return may_be(
        any(
            not path.is_file()
            or path.name.startswith("shard-")
            or find_part(StoreFolder(path.parent), path.name, ())
            for path in paths
        )
    )


def _not_fitting(manifest: Manifest) -> Found:
    root = next((root for root, paths in _copies(manifest).items() if "config.json" in paths), None)
    weights = [entry.path for entry in manifest.files if entry.info]
    loaded = root is not None and any(is_standard(stem_of(os.path.basename(path))) for path in weights)
    if (loaded or manifest.settings.get("base_model")) and manifest.stats.get("input_warnings"):
        return None
    if not (root and loaded):
        return []
    trained = any(each.path.endswith((*TORCH_SUFFIXES, ".distcp")) for each in manifest.inputs)
    if not all((manifest.folder / path).is_file() for path in weights):  # they are in an object store
        return may_be(trained or manifest.settings.get("base_model"))
    model = fitted(open_model(str(root)), "", thorough=trained and not manifest.settings.get("base_model"))
    return all_files(manifest, any(each.origin.repairs for each in model.checkpoints))


def _with_part_of_an_adapter(manifest: Manifest) -> Found:
    """The shared companions do not record the adapters, but the variants beside them do."""
    beside = manifests_in(manifest.folder) if manifest.name == "companions" else ()
    made = next((m for m in (manifest, *beside) if m.task == "convert" and m.settings.get("lora")), None)
    if made is None:
        return []
    notes, copies = made.stats.get("adapter_warnings", ()), _copies(manifest)
    if any("no longer tied" not in each for each in notes) or (copies and "vocab_size" in made.stats):
        return None
    read = {str(_here(each.path, made)) for each in made.inputs}
    for location in made.settings["lora"]:
        path = _here(location, made)
        adapter = _source(str(next(path.glob("adapter_model.*"), path) if path.is_dir() else path), made).only
        found, stated = files_beside(adapter, (), read), header_settings(adapter, ())
        has_alphas = any(tensor.name.endswith(".alpha") for tensor in adapter.tensors)
        pairs = ((root / name, blob) for root in copies for name, blob in found.files.items())
        other = any(
            b.shown not in read and (not a.is_file() or a.read_bytes() != content(b)) for a, b in pairs
        )
        if found.weights or other or (stated and not has_alphas):
            return None
    return []


def _of_other_tokens(manifest: Manifest) -> Found:
    if _copies(manifest):
        models = [
            _source(location, manifest)
            for location in manifest.settings["input"]
            if not location.endswith((SUFFIX, *TORCH_SUFFIXES))
        ]
        check_tokens(models)
        check_labels(models)
    return []


def _source_tensors(manifest: Manifest) -> list[Tensor]:
    """List the source's tensors, or nothing unless they are in safetensors files that are still here."""
    paths = [_here(each.path, manifest) for each in manifest.inputs]
    files = [path for path in paths if path.name.endswith((SUFFIX, *TORCH_SUFFIXES, ".distcp"))]
    is_here = all(path.suffix == SUFFIX and path.is_file() for path in files)
    return [tensor for path in files if is_here for tensor in read_header(Blob.of(path))[1]]


def _own_tensors(manifest: Manifest) -> list[Tensor]:
    return [tensor for _, _, tensors in _headers(manifest) for tensor in tensors]


def _served(manifest: Manifest) -> dict[str, Any] | None:
    """Return the config of a compressed-tensors folder, or its source's if the folder is in an object store."""
    variant = VARIANTS.get(manifest.stats.get("variant", ""))
    if not (variant and variant.is_served):
        return None
    own = manifest.folder / variant.name / "config.json"
    read = [_here(each.path, manifest) for each in manifest.inputs if each.path.endswith("/config.json")]
    return dict(read_json(Blob.of(own if own.is_file() else read[0])))


def _with_rounded_tables(manifest: Manifest) -> Found:
    items = manifest.settings["input"] if manifest.task == "merge" else ()
    casts = {item["cast"] for item in items} | {_CASTS.get(manifest.stats.get("variant", ""))}
    if not (casts := casts & set(_CASTS.values())):
        return []
    source, kept = (
        _source_tensors(manifest),
        {key.rpartition("/")[2] for key in manifest.stats.get("uncast", ())},
    )
    floats = [
        t for t in source or _own_tensors(manifest) if t.dtype in WIDE_FLOATS and not _SCALE.search(t.name)
    ]
    tables = tables_among({t.name: t.shape for t in floats}) - kept
    changed = (t.name for t in floats if ({t.dtype} != casts if source else t.dtype in casts))
    return may_be(any(name in tables and not needs_float32_in_any_model(name) for name in changed))


def _of_several_float_types(manifest: Manifest) -> Found:
    if not (config := _served(manifest)):
        return []
    is_here = all((manifest.folder / entry.path).is_file() for entry in manifest.files)
    tensors = (not is_here and _source_tensors(manifest)) or _own_tensors(manifest)
    floats, needs_float32 = [t for t in tensors if t.dtype in WIDE_FLOATS], float32_rule(config)
    tables = tables_among({t.name: t.shape for t in floats})
    types = {
        t.dtype
        for t in floats
        if t.name.endswith(".weight_scale") or not (t.name in tables or needs_float32(t.name))
    }
    types.update(filter(None, [stated_dtype(config)]))
    return all_files(manifest, len(types) > 1 or ("F16" in types and "fp4" in manifest.name))


def _with_unreadable_layers(manifest: Manifest) -> Found:
    layers, config = [layer for layer, _ in manifest.stats.get("errors", ())], _served(manifest)
    shapes: dict[str, Shape] = dict.fromkeys(layers, (1, 1))
    if layers and (manifest.settings.get("include") or manifest.settings.get("like")):  # it may name a Conv1D
        shapes |= {
            t.name.removesuffix(".weight"): t.shape for t in _own_tensors(manifest) if len(t.shape) == 2
        }
    elif config and outside_language_model([*layers, *["visual"] * _left_for("tower", manifest)]) & {*layers}:
        return None
    return all_files(manifest, not unquantisable(shapes, config).keys().isdisjoint(layers))


def _left_for(reasons: str, manifest: Manifest) -> bool:
    return any(re.search(reasons, reason) for reason, _ in manifest.stats["left"])


def _with_layers_not_ignored(manifest: Manifest) -> Found:
    """The pattern for a stack of experts had the file's name for it, which is right only if that is `experts`."""
    if not (config := _served(manifest)):
        return []
    states, has_stacks = manifest.stats.get("experts", ()), "fused_experts" in manifest.stats
    ignore = config["quantization_config"]["ignore"] if has_stacks else ()
    stacks = [each.removesuffix(r"(\..*)?$") for each in ignore if re.search(r"\d\\\..*\?\$$", each)]
    misnamed = not all(each.endswith(".experts") for each in stacks)
    renamed = config["model_type"] in ("blip-2", "gemma3n_text")
    return may_be(misnamed or renamed or "left" in states or (has_stacks and "quantised" in states))


def _misread_by_transformers(manifest: Manifest) -> Found:
    if not (config := _served(manifest)):
        return []
    kind, name, unusual = config["model_type"], manifest.name, _left_for(BY_REQUEST.pattern, manifest)
    renamed = kind in ("paddleocr_vl", "deepseek_v4", "zamba", "zamba2") or (unusual and kind not in DECODERS)
    cut = rearranged(config, (f"{layer}.weight" for layer, _ in manifest.stats["errors"]))
    return may_be(
        renamed
        or (cut and name in ("fp8_block", "nvfp4a16"))
        or any(name not in _EXPERTS_NOT_MISREAD[state] for state in manifest.stats.get("experts", ()))
        or float32_rule(config)("weight_scale")
        or ("a16" in name and _READS_ITS_WEIGHTS.match(kind))
        or ("fp4" in name and stated_dtype(config) == "F32")
    )


_HEADER_ORDER = Correction(
    2,
    "the header's keys are not in the order of the data, so mmgp (WanGP) misreads it",
    _misordered,
    propagates=False,
)
_SUBFOLDERS = Correction(2, "the model's subfolders are missing", _without_subfolders)
_COPYING = (
    _HEADER_ORDER,
    _SUBFOLDERS,
    Correction(2, "layers of _quantization_metadata were dropped", _without_listed_layers),
    Correction(5, "quantised weights are laid out as a plain model", _passing_for_plain),
)
_MODEL_FOLDERS = (
    Correction(5, "files that are not the model's own were copied", _with_private_files, propagates=False),
    Correction(
        5, "a notice or another of the model's files was not copied", _without_notices, propagates=False
    ),
    Correction(5, "a config or a template is not in bare UTF-8", _in_another_encoding, propagates=False),
    Correction(5, "it holds only one rank's part of the checkpoint", _of_one_rank),
    Correction(5, "the weights do not fit the config beside them", _not_fitting),
)

_TABLES = Correction(5, "a schedule or another table was rounded with the weights", _with_rounded_tables)

SHARD_CORRECTIONS = (
    *_COPYING,
    Correction(2, "a scale is in another file than its weight", _scales_apart, propagates=False),
    Correction(2, "diffusers does not find the index under this name", _misnamed_index, propagates=False),
    *_MODEL_FOLDERS,
)
MERGE_CORRECTIONS = (
    *_COPYING,
    Correction(2, "a LoRA adapter was appended to the model, and not applied", _with_adapter),
    Correction(2, "tensors that need float32 were cast", _below_float32),
    *_MODEL_FOLDERS,
    _TABLES,
)
SPLIT_CORRECTIONS = (*_COPYING, *_MODEL_FOLDERS)
CONVERT_CORRECTIONS = (
    _HEADER_ORDER,
    _SUBFOLDERS,
    Correction(2, "the quantised source was not understood in full", _wrongly_dequantised),
    Correction(2, "the config still describes quantised weights", _with_stale_config),
    Correction(
        2,
        "tensors that need float32, or that exclude names, were cast",
        _below_float32,
        ignored_keys=("exclude",),
    ),
    *_MODEL_FOLDERS,
    Correction(
        5, "an adapter's tokenizer, settings, head or other weights were lost", _with_part_of_an_adapter
    ),
    _TABLES,
    Correction(
        5, "the folder's floats are not all of a type that loaders run it in", _of_several_float_types
    ),
    Correction(5, "a layer was quantised that loaders take only unquantised", _with_unreadable_layers),
    Correction(
        5,
        "vLLM would take experts or other layers that are left for quantised",
        _with_layers_not_ignored,
        propagates=False,
    ),
    Correction(5, "transformers would refuse or misread it", _misread_by_transformers, propagates=False),
)
AVERAGE_CORRECTIONS = (
    *_MODEL_FOLDERS,
    Correction(5, "LoRA factors were averaged", lambda old: all_files(old, "lora_factors" in old.stats)),
    Correction(5, "the inputs' token ids, labels or adapters differ", _of_other_tokens),
)
