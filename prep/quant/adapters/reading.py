"""Sorts an adapter's tensors, in the layouts of PEFT, diffusers and kohya, and finds the weight that each means."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prep.checkpoints.checkpoint import Checkpoint
from prep.checkpoints.folders import Blob, read_json
from prep.checkpoints.header import FP8, WIDE_FLOATS, Tensor
from prep.checkpoints.model import ADAPTER_CONFIG
from prep.checkpoints.numbers import to_float32
from prep.checkpoints.skeletons import Skeleton
from prep.core.errors import InputError
from prep.core.untrusted import printable, some
from prep.quant.adapters.applying import STACK, parameter_of
from prep.quant.adapters.config import (
    DIFFUSERS_SETTINGS,
    KOHYA_ALPHA,
    AdapterConfig,
    Beside,
    files_beside,
    header_settings,
    understand,
)
from prep.quant.weights import Update, Weight

_PEFT_PREFIX = "base_model.model."
_NAME = r"(?:\.(?!weight$|bias$)[\w-]+)?"
"""The adapter's own name, such as `default`, which a plain state dict keeps."""
_ROLES = {
    "down": rf"(?:lora_A{_NAME}|lora_down|lora\.down|lora_linear_layer\.down)\.weight",
    "up": rf"(?:lora_B{_NAME}|lora_up|lora\.up|lora_linear_layer\.up)\.weight",
    "embedding_down": rf"lora_embedding_A{_NAME}",
    "embedding_up": rf"lora_embedding_B{_NAME}",
    "magnitude": rf"lora_magnitude_vector{_NAME}(?:\.weight)?",
    "up_bias": rf"lora_B{_NAME}\.bias",
    "alpha": "alpha",
    "diff": "diff",
    "diff_b": "diff_b",
}
_PART = re.compile(rf"(?P<module>.+?)\.(?:{'|'.join(f'(?P<{role}>{end})' for role, end in _ROLES.items())})")
_WRAPPED_ORIGINAL = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")
_TOKENS = re.compile(rf"(?P<module>.+?)(\.token_adapter)?\.trainable_tokens_(?P<kind>delta|original){_NAME}")
_WRAPPED_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")


@dataclass(frozen=True)
class Change:
    """An update of one parameter, which is named as the adapter names it."""

    module: str
    parameter: str
    update: Update
    fan_in_fan_out: bool = False
    peft_version: tuple[int, ...] = ()
    first_row: int = 0
    """Tells apart the changes to parts of one fused weight."""


@dataclass(frozen=True)
class Tokens:
    """Rows of an embedding or a head that were trained in full."""

    module: str
    tensor: Tensor
    rows: tuple[int, ...]


@dataclass(frozen=True)
class Saved:
    """A whole tensor that replaces the base's."""

    name: str
    tensor: Tensor
    is_copy: bool
    """Whether training gave the module a copy of its own. If not, the weights tied to it changed with it."""


@dataclass(frozen=True)
class Adapter:
    checkpoint: Checkpoint
    strength: float
    """The user's factor on its updates."""
    config_file: Blob | None
    configs: Mapping[str, AdapterConfig]
    """By the prefix of the tensors that each describes."""
    changes: list[Change]
    saved: list[Saved]
    tokens: list[Tokens]
    beside: Beside


def read_adapter(
    checkpoint: Checkpoint, strength: float, ignored: Sequence[str], read: Collection[str]
) -> Adapter:
    """Account for every tensor, header field and file of an adapter, but those `ignored` or `read` as other inputs."""
    stated = header_settings(checkpoint, ignored)
    config_file, configs = _find_configs(checkpoint, stated)
    tokens = list[Tokens]()
    modules, saved, unknown = defaultdict[str, dict[str, Tensor]](dict), list[Saved](), list[str]()
    for tensor in checkpoint.tensors:
        name = tensor.name.removeprefix(_PEFT_PREFIX)
        config, _ = _config_of(name, configs)
        found = _PART.fullmatch(name)
        if config and (trained := _TOKENS.fullmatch(name)):
            if trained["kind"] == "delta":  # the others are the base's rows
                tokens.append(_tokens(_WRAPPED_ORIGINAL.sub("", trained["module"]), tensor, config))
        elif found and not (config and config.saves(name) and "lora_" not in name):
            module, role = found["module"], str(found.lastgroup)
            parts = modules[module if STACK.fullmatch(module) else _WRAPPED_ORIGINAL.sub("", module)]
            if parts.setdefault(role, tensor) is not tensor:
                raise refused(tensor, f"has the same role as {parts[role].name}")
        elif config and (config_file or DIFFUSERS_SETTINGS in checkpoint.metadata):
            # Trained tokens wrap a copy like any other layer.
            is_copy = config.saves(name) and not _WRAPPED_ORIGINAL.search(
                name.replace(".token_adapter.base_layer", "")
            )
            saved.append(Saved(_WRAPPED_COPY.sub("", _WRAPPED_ORIGINAL.sub("", name)), tensor, is_copy))
        else:
            unknown.append(tensor.name)
    if unknown:
        raise InputError(
            f"{checkpoint.shown} has tensors that are no part of a LoRA that prep knows: {some(unknown)}.\n"
            f"If PEFT wrote it, put its {ADAPTER_CONFIG} beside it."
        )
    changes = [each for name, parts in modules.items() for each in _changes(name, parts, configs, strength)]
    if not (changes or saved or tokens):
        raise InputError(f"{checkpoint.shown} holds no tensor. Gather the adapter from all ranks to save it.")
    beside = files_beside(checkpoint, ignored, read)
    if more := beside.weights:
        names = (_WRAPPED_ORIGINAL.sub("", each.name.removeprefix(_PEFT_PREFIX)) for each in more.tensors)
        saved += [Saved(name, each, False) for name, each in zip(names, more.tensors, strict=True)]
        checkpoint = replace(checkpoint, files=checkpoint.files | more.files)
    return Adapter(checkpoint, strength, config_file, configs, changes, saved, tokens, beside)


def _tokens(module: str, tensor: Tensor, config: AdapterConfig) -> Tokens:
    # A head that is tied to the embedding repeats its rows, and the config does not name it.
    rows = config.rows_of(module) or next(iter(config.tokens.values()), ())
    if not rows or len(tensor.shape) != 2 or tensor.shape[0] != len(rows) or tensor.dtype not in WIDE_FLOATS:
        raise refused(
            tensor, f"is {tensor.dtype} {list(tensor.shape)}, for {len(rows):,} trainable_token_indices"
        )
    return Tokens(module, tensor, tuple(rows))


def refused(tensor: Tensor, why: str, advice: str = "") -> InputError:
    message = f"{printable(tensor.name)} in {tensor.source.shown} {printable(why)}."
    return InputError(f"{message}\n{advice}" if advice else message)


def _find_configs(
    checkpoint: Checkpoint, stated: dict[str, Any]
) -> tuple[Blob | None, dict[str, AdapterConfig]]:
    """Read the settings beside an adapter or in its header. Raise if its scale is unknown, or stated in two ways."""
    names, blob = [tensor.name for tensor in checkpoint.tensors], checkpoint.folder.blob(ADAPTER_CONFIG)
    by_peft = checkpoint.stem == "adapter_model" or any(name.startswith(_PEFT_PREFIX) for name in names)
    has_alphas = any(name.endswith(".alpha") for name in names)
    # A kohya file may lie beside the PEFT adapter that it was made from.
    by_kohya = has_alphas or any(".lora_down." in name for name in names)
    ranks = {
        t.shape[0] for t in checkpoint.tensors if t.shape and (m := _PART.fullmatch(t.name)) and m["down"]
    }
    header, recorded = f"The header of {checkpoint.shown}", stated.pop(KOHYA_ALPHA, None)
    if blob and (by_peft or (checkpoint.whole_folder and not by_kohya)):
        tables = {"": read_json(blob)}
    elif DIFFUSERS_SETTINGS in checkpoint.metadata:
        blob, tables = None, _diffusers_settings(checkpoint)
    elif "lora_alpha" in stated and (len(ranks) == 1 or "r" in stated):
        return None, {"": understand({"r": min(ranks, default=1)} | stated, header)}
    elif by_peft and not by_kohya:
        raise InputError(
            f"{checkpoint.shown} has no {ADAPTER_CONFIG} beside it, so its lora_alpha is unknown.\n"
            "Put there the one that PEFT saved."
        )
    else:
        open_ended = {key: value for key, value in stated.items() if key != "r" and value}
        # Converters fold kohya's alpha into the factors and keep the header, so it may have been applied.
        if not has_alphas and isinstance(recorded, int | float) and ranks != {recorded}:
            open_ended[KOHYA_ALPHA] = recorded
        for key, value in open_ended.items():
            raise InputError(
                f"{header} sets {printable(key)} to {json.dumps(value)[:60]}, which leaves its scale open.\n"
                f"Add lora_ignore={printable(key)}, and lora_scale=ALPHA/RANK as a number unless the factors hold it."
            )
        return None, {}
    for key, value in stated.items():
        if other := next(
            (
                each
                for each in tables.values()
                if each.get(key, value) != value and not isinstance(value, list)
            ),
            None,
        ):
            raise InputError(
                f"{header} sets {printable(key)} to {json.dumps(value)[:60]}, "
                f"and its config to {json.dumps(other[key])[:60]}.\n"
                f"If the config is right, add lora_ignore={printable(key)}"
            )
    return blob, {
        prefix: understand(stated | each, blob.shown if blob else header) for prefix, each in tables.items()
    }


def _diffusers_settings(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """Read the settings that diffusers keeps in the metadata, with keys such as `unet.lora_alpha`."""
    shown = f"The {DIFFUSERS_SETTINGS} of {checkpoint.shown}"
    by_prefix = defaultdict[str, dict[str, Any]](dict)
    try:
        for name, value in json.loads(checkpoint.metadata[DIFFUSERS_SETTINGS]).items():
            component, dot, key = name.rpartition(".")
            by_prefix[component + dot][key] = value
    except (ValueError, AttributeError, RecursionError):
        raise InputError(f"{shown} is no JSON object.") from None
    return by_prefix


def _config_of(name: str, configs: Mapping[str, AdapterConfig]) -> tuple[AdapterConfig | None, str]:
    """Return the config that describes a name, and the name without that config's prefix."""
    prefix = max((each for each in configs if name.startswith(each)), key=len, default="")
    return configs.get(prefix), name.removeprefix(prefix)


def _changes(
    module: str, parts: dict[str, Tensor], configs: Mapping[str, AdapterConfig], strength: float
) -> Iterator[Change]:
    for role, tensor in parts.items():
        if role != "alpha" and tensor.dtype not in (*WIDE_FLOATS, *FP8):
            raise refused(tensor, f"is {tensor.dtype}, and not a float type")
    for role, parameter in ("diff", "weight"), ("diff_b", "bias"):
        if role in parts:
            yield Change(module, parameter, Update(parts.pop(role), None, strength))
    if not parts:
        return
    kind = "embedding_" if "embedding_down" in parts else ""
    if not {f"{kind}down", f"{kind}up"} <= parts.keys():
        raise refused(next(iter(parts.values())), "belongs to a layer that lacks one of its two factors")
    down, up = parts.pop(f"{kind}down"), parts.pop(f"{kind}up")
    _check_factors(down, up)
    config, own_name = _config_of(module, configs)
    if config and config.target_parameters and not (kind or parts) and STACK.fullmatch(own_name):
        yield _expert_change(own_name, down, up, config, strength)
        return
    if config and config.targets(f"{own_name}.weight"):
        own_name += ".weight"  # PEFT then matches its patterns with the parameter's name
    scale = strength * _scale(down, parts.pop("alpha", None), config, own_name)
    magnitude = parts.pop("magnitude", None)
    if config and config.use_dora != bool(magnitude):
        why = "has no magnitude vector" if config.use_dora else "is a magnitude vector"
        raise refused(magnitude or down, f"{why}, but use_dora is {json.dumps(config.use_dora)}")
    if magnitude and magnitude.size != up.shape[0]:
        raise refused(magnitude, f"has {magnitude.size:,} values for {up.shape[0]:,} outputs")
    update = Update(up, down, scale, transposed=bool(kind), magnitude=magnitude)
    yield Change(module, "weight", update, bool(config and config.fan_in_fan_out))
    if bias := parts.pop("up_bias", None):
        yield Change(module, "bias", Update(bias, None, scale))
    for tensor in parts.values():
        raise refused(tensor, f"is a third factor beside {down.name} and {up.name}")


def _expert_change(module: str, down: Tensor, up: Tensor, config: AdapterConfig, strength: float) -> Change:
    found = STACK.fullmatch(module)
    if not (found and (parameter := parameter_of(found, config))):
        raise refused(down, "belongs to none of the target_parameters of the adapter's config")
    name = f"{found['stack']}.{parameter}"
    if down.shape[0] % (rank := int(config.rank.of(name))):
        raise refused(down, f"has {down.shape[0]:,} rows, which is no multiple of its rank, {rank}")
    update = Update(up, down, strength * config.scale_of(name), experts=down.shape[0] // rank)
    return Change(found["stack"], parameter, update, peft_version=config.peft_version)


def _check_factors(down: Tensor, up: Tensor) -> None:
    for tensor in down, up:
        if len(tensor.shape) < 2 or not tensor.size:
            advice = "If ZeRO-3 or FSDP trained it, gather the adapter from all ranks to save it."
            raise refused(tensor, f"is {list(tensor.shape)}, which is no matrix", advice)
    if not up.shape[1] == math.prod(up.shape[1:]) == down.shape[0]:
        raise refused(up, f"is {list(up.shape)}, which does not fit the {list(down.shape)} of {down.name}")


def _scale(down: Tensor, alpha: Tensor | None, config: AdapterConfig | None, module: str) -> float:
    rank, stated = down.shape[0], _number(alpha) if alpha else None
    if config is None:
        return 1.0 if stated is None else stated / rank
    if config.rank.of(module) != rank:
        raise refused(down, f"has rank {rank}, but the adapter's config gives it {config.rank.of(module):g}")
    if alpha and stated != config.alpha.of(module):
        raise refused(alpha, f"is {stated:g}, but the adapter's config says {config.alpha.of(module):g}")
    return config.scale_of(module)


def _number(tensor: Tensor) -> float:
    if tensor.size == 1 and tensor.dtype in (*WIDE_FLOATS, "I64", "I32"):
        data = tensor.read()
        is_float = tensor.dtype in WIDE_FLOATS
        value = to_float32(data, tensor.dtype)[0] if is_float else int.from_bytes(data, "little", signed=True)
        if math.isfinite(value):
            return float(value)
    raise refused(tensor, "is not one finite number")


_LEADING = (
    r"base_model|model|module|_orig_mod|transformer|language_model|text_model|backbone"
    r"|diffusion_model|unet|text_encoder(_\d)?|cond_stage_model|conditioner\.embedders\.0"
)
"""Leading modules that a checkpoint has or lacks, depending on the class and the version that saved it."""
_KOHYA = re.compile(r"(?:lora|lycoris)_(?:(unet|transformer|te\d?)_)?")
_RENAMED = {".vision_model.": ".", ".block_sparse_moe.": ".mlp."}
_RENAMED_IN_EXPERTS = {".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}
"""What files have, and what transformers 5 calls it in a loaded model."""
_DENOISER = ("unet", "transformer")


class Finder:
    def __init__(
        self, weights: Iterable[Weight], model_types: Iterable[str], loaded: Skeleton | None
    ) -> None:
        """A model's type is a wrapper too, as `bert` is in BERT's task models. `loaded` knows transformers' names."""
        self._loaded, self._by_place = loaded, dict[str | None, Weight]()
        self._wrapper = re.compile(rf"({'|'.join([_LEADING, *map(re.escape, model_types)])})\.")
        self._known = defaultdict[str, list[tuple[bool, Weight]]](list)
        """By each spelling, the weights that have it, and whether it is their whole name."""
        self._components = set[str]()
        for weight in weights:
            self.add(weight)

    def add(self, weight: Weight) -> None:
        self._components.add(weight.component)
        if self._loaded and (place := self._loaded.place(weight.name)) and self._is_whole(weight):
            self._by_place[place] = weight
        for form in self._forms(weight.name):
            for spelling in {form, form.replace(".", "_")}:
                self._known[spelling].append((form == weight.name, weight))

    def _is_whole(self, weight: Weight) -> bool:
        """Tell whether transformers loads a weight as it is stored. A stack of experts may be transposed."""
        return not (self._loaded and self._loaded.converts(weight.name)) or (
            len(weight.shape) == 3 and weight.name.endswith("_proj")
        )

    def find(self, name: str) -> Weight | None:
        """Return the weight that transformers gives this name, or else the one that has it in the files."""
        if not self._loaded or (weight := self._by_place.get(name)) is None:
            weight = self._by_name(name)
        if weight is None and self._loaded and not self._loaded.converts(name):
            return self._by_place.get(self._loaded.place(name))
        if weight and self._loaded and name in self._loaded.shapes and not self._is_whole(weight):
            raise InputError(
                f"transformers rearranges {printable(weight.name)} as it loads it, so the adapter's update does not "
                "fit the stored values.\nMerge this adapter with PEFT."
            )
        return weight

    def _by_name(self, name: str) -> Weight | None:
        """Return the weight with this name, or else the only one that has it but for wrappers."""
        components, forms = self._search_for(name)
        for form in forms:
            hits = [hit for hit in self._known.get(form, ()) if hit[1].component in components]
            found = [weight for whole, weight in hits if whole] or [weight for _, weight in hits]
            if len(found) > 1:
                raise InputError(
                    f"The adapter's {printable(name)} may mean any of {some(each.key for each in found)}.\n"
                    "Give as input only the model that it was trained on."
                )
            if found:
                return found[0]
        return None

    def _search_for(self, name: str) -> tuple[Iterable[str], Iterable[str]]:
        """Return the components to look in, and the spellings to try in turn."""
        if not (kohya := _KOHYA.match(name)):
            first, _, rest = name.partition(".")
            if first in self._components:
                return [first], self._forms(rest)
            return self._components, self._forms(name)
        rest, part = name[kohya.end() :].replace(".", "_"), kohya[1] or "unet"
        encoder = "text_encoder" if part in ("te", "te1") else f"text_encoder_{part[2:]}"
        return ["", *(_DENOISER if part in _DENOISER else [encoder])], [
            rest,
            rest.removeprefix("text_model_"),
        ]

    def _forms(self, name: str) -> Iterator[str]:
        """Yield a name, and what is left of it as one wrapper after another is removed."""
        yield name
        while found := self._wrapper.match(name):
            yield (name := name[found.end() :])
        renamed = name
        for old, new in (_RENAMED | _RENAMED_IN_EXPERTS if ".experts." in name else _RENAMED).items():
            renamed = renamed.replace(old, new)
        if renamed != name:
            yield renamed
