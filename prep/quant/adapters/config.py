"""Accounts for what comes with an adapter's tensors: PEFT's settings, its header's fields and its folder's files."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prep.checkpoints.checkpoint import Checkpoint, read_checkpoint
from prep.checkpoints.configs import CONFIG_FILE
from prep.checkpoints.folders import Blob, Folder, StoreFolder
from prep.checkpoints.model import ADAPTER_CONFIG, LICENCE, find_companions, is_output, is_transformer
from prep.checkpoints.names import SUFFIX, TORCH_SUFFIXES, is_adapter_tensor
from prep.core.errors import InputError
from prep.core.settings import matches
from prep.core.untrusted import printable, some
from prep.engine.manifest import SUFFIX as MANIFEST
from prep.engine.manifest import manifests_in

_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version"),
    # The adapter's tensors show what these chose.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "lora_bias"),
    # These concern training alone, or a feature that another key turns on.
    *("lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_BASE_PRESERVING_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_PARAMETER = re.compile(r"(.*\.)?(gate_up_proj|up_proj|down_proj|weight)")
_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _is_rank(value: Any) -> bool:
    return _is_number(value) and value >= 1


def _is_flag(value: Any) -> bool:
    return value is None or isinstance(value, bool)


def _table_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value is None or (isinstance(value, dict) and all(map(check, value.values())))


def _is_names(value: Any) -> bool:
    return value is None or (isinstance(value, list) and all(isinstance(each, str) for each in value))


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is int and each >= 0 for each in value)


_UNDERSTOOD: dict[str, Callable[[Any], bool]] = {
    "peft_type": lambda value: value in ("LORA", "TRAINABLE_TOKENS"),
    "trainable_token_indices": lambda value: _is_rows(value) or _table_of(_is_rows)(value),
    "token_indices": _is_rows,
    "init_weights": _is_flag,
    "init_lora_weights": lambda value: value in _BASE_PRESERVING_INITS,
    "r": _is_rank,
    "lora_alpha": _is_number,
    "rank_pattern": _table_of(_is_rank),
    "alpha_pattern": _table_of(_is_number),
    "modules_to_save": _is_names,
    "target_parameters": lambda value: _is_names(value) and all(map(_PARAMETER.fullmatch, value or ())),
    **dict.fromkeys(["use_rslora", "use_dora", "fan_in_fan_out", "ensure_weight_tying"], _is_flag),
}
_ADVICE = {
    "peft_type": "prep merges only LoRA and DoRA adapters.",
    "init_lora_weights": (
        "Such an initialisation may change the base weights. Save the adapter with PEFT's "
        "path_initial_model_for_weight_conversion, or merge into the changed base and set this key to true."
    ),
}


@dataclass(frozen=True)
class ByModule:
    """A number, and other numbers for the modules that match a pattern. The first match counts."""

    default: float
    patterns: Sequence[tuple[re.Pattern[str], float]]

    def of(self, module: str) -> float:
        return next((value for pattern, value in self.patterns if pattern.match(module)), self.default)


@dataclass(frozen=True)
class AdapterConfig:
    rank: ByModule
    alpha: ByModule
    use_rslora: bool
    use_dora: bool
    fan_in_fan_out: bool
    modules_to_save: Sequence[str]
    base_model: str
    target_parameters: Sequence[str]
    peft_version: tuple[int, ...]
    tokens: Mapping[str, Sequence[int]]
    """The trained rows, by the end of a module's name."""
    model_class: str
    """The name of the class that was adapted, or its end, if the config tells."""

    def rows_of(self, module: str) -> Sequence[int] | None:
        ends = [end for end in self.tokens if module.endswith(end)]
        return self.tokens[max(ends, key=len)] if ends else None

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{each}") for each in self.target_parameters)

    def scale_of(self, module: str) -> float:
        rank = self.rank.of(module)
        return self.alpha.of(module) / (math.sqrt(rank) if self.use_rslora else rank)

    def saves(self, name: str) -> bool:
        """Tell whether a tensor lies in one of `modules_to_save`. PEFT matches the end of a module's name."""
        return any(f"{each}." in name for each in self.modules_to_save)


def understand(settings: Mapping[str, Any], shown: str) -> AdapterConfig:
    """Check the settings of a `LoraConfig`. A key that prep does not know must be null, false or empty."""
    for name in sorted(settings, key=lambda name: name != "peft_type"):
        value = settings[name]
        if name in _WITHOUT_EFFECT:
            continue
        if not (_UNDERSTOOD[name](value) if name in _UNDERSTOOD else _is_off(value)):
            raise InputError(
                f"{shown} sets {printable(name)} to {json.dumps(value)[:80]}, which prep cannot merge.\n"
                + _ADVICE.get(name, "Merge this adapter with PEFT.")
            )
    tokens, mapping = (
        settings.get("trainable_token_indices") or settings.get("token_indices"),
        settings.get("auto_mapping"),
    )
    named = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    return AdapterConfig(
        ByModule(settings.get("r", _DEFAULT_RANK), _patterns(settings, "rank_pattern", shown)),
        ByModule(settings.get("lora_alpha", _DEFAULT_ALPHA), _patterns(settings, "alpha_pattern", shown)),
        use_rslora=bool(settings.get("use_rslora")),
        use_dora=bool(settings.get("use_dora")),
        fan_in_fan_out=bool(settings.get("fan_in_fan_out")),
        modules_to_save=settings.get("modules_to_save") or (),
        base_model=str(settings.get("base_model_name_or_path") or ""),
        target_parameters=settings.get("target_parameters") or (),
        peft_version=tuple(map(int, re.findall(r"[0-9]{1,4}", str(settings.get("peft_version")))[:3])),
        tokens={"": tokens} if isinstance(tokens, list) else tokens or {},
        model_class=str(named or _CLASSES.get(str(settings.get("task_type")), "")),
    )


def _is_off(value: Any) -> bool:
    return value is None or value is False or value in ([], {})


def _patterns(settings: Mapping[str, Any], name: str, shown: str) -> list[tuple[re.Pattern[str], float]]:
    try:
        return [(re.compile(rf"(.*\.)?({key})$"), n) for key, n in (settings.get(name) or {}).items()]
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(
            f"{name} in {shown} has a key that is no regular expression: {printable(str(error))}."
        ) from None


DIFFUSERS_SETTINGS = "lora_adapter_metadata"
KOHYA_ALPHA = "ss_network_alpha"
_HEADER_SETTINGS = {
    **dict.fromkeys(["lora_alpha", "alpha", "network_alpha"], "lora_alpha"),
    **dict.fromkeys(["r", "rank", "lora_r", "lora_rank", "lora_dim", "network_dim"], "r"),
    **{name: name for name in ("use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "fan_in_fan_out")},
}
"""The fields that are settings of PEFT's, with PEFT's names for them."""
_TABLES = ("lora_config", "peft_config", "adapter_config")
_RECORD = re.compile(
    r"(ss|sshs|ot)_.*|modelspec\..*|kohya_config|lora_dropout|target_modules|_quantization_metadata"
)
"""What kohya's scripts and OneTrainer record of a run."""
_DESCRIPTION = re.compile(
    r"(?i)(?!.*(alpha|scal|rank|dim|strength|multipl))(.*[._ -])?"
    r"(format|name|title|author|creat|descri|licen|version|date|time"
    r"|software|tool|framework|library|source|url|hash|sha256|tag|trigger|prompt|comment|note|model|architecture"
    r"|step|epoch|loss|train|seed|lr|learning|optimi|batch|resolution|dtype|precision|convert|thumbnail|encoder|config$).*"
)
_TRAINED_IN_FULL = "non_lora_trainables.bin"
"""Where LLaVA and its descendants save the weights that they train without an adapter."""
_OWN_FOLDER = ("adapter_model", "pytorch_lora_weights")
_NO_WEIGHTS = re.compile(
    r"(?i).*\.(md|rst|txt|log|out|err|html|pdf|jsonl?|ya?ml|toml|ini|cfg|csv|tsv|parquet|arrow|py|sh|ipynb|lock"
    r"|png|jpe?g|gif|svg|webp|mp4|wav|db|gguf)|\..*|latest|checkpoint_complete|events\.out\..*|readme|modelfile|makefile|dockerfile"
    r"|(optimizer|scheduler|scaler|training_args|rng_state|(random|recipe)_states?|sampler|dl_state_dict|pytorch_model_fsdp)"
    r"(_\d+)*\.(pt|pth|bin|pkl)"
)
_OF_THE_RUN = re.compile(
    r"\..*|(tmp-)?checkpoint-\w+|global_step\d+|(optimizer|pytorch_model_fsdp)_\d+|runs|logs|wandb|mlruns|outputs"
)
_DEPTH = 2
_NAMED = 10


@dataclass(frozen=True)
class Beside:
    files: dict[str, Blob] = field(default_factory=dict)
    """The tokenizer and the configs that training used, by their paths."""
    weights: Checkpoint | None = None
    not_read: Sequence[str] = ()


def header_settings(adapter: Checkpoint, ignored: Sequence[str]) -> dict[str, Any]:
    """Return the settings that an adapter's header states. Raise at a field that may be one and is not known."""
    settings: dict[str, Any] = {}
    for name, text in adapter.metadata.items():
        if matches(ignored, name):
            continue
        value: Any = text
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(text.lower() if text in ("True", "False") else text)
        if name in _HEADER_SETTINGS or name == KOHYA_ALPHA:
            settings[_HEADER_SETTINGS.get(name, name)] = value
        elif name in _TABLES and isinstance(value, dict):
            settings |= value
        elif name in _TABLES or not (
            name == DIFFUSERS_SETTINGS or _RECORD.fullmatch(name) or _DESCRIPTION.fullmatch(name)
        ):
            raise InputError(
                f"The header of {adapter.shown} sets {printable(name)} to {printable(text[:60])}, "
                "which prep does not know.\n"
                f"If it does not change how the adapter is applied, add lora_ignore={printable(name)}"
            )
    return settings


def files_beside(adapter: Checkpoint, ignored: Sequence[str], read: Collection[str]) -> Beside:
    """Sort the files of an adapter's own folder. Raise at one that may hold weights, unless the job has `read` it."""
    folder = adapter.folder
    if not (adapter.whole_folder or adapter.stem in _OWN_FOLDER):
        return Beside()  # it is one file among others
    found = find_companions(folder, adapter.files)
    if isinstance(folder, StoreFolder):  # prep may have written a merged model here
        made = (entry.path for manifest in manifests_in(folder.store) for entry in manifest.files)
        read = {*read, *(f"{folder.shown}/{path}" for path in made)}
    files = {
        path: blob
        for path, blob in found.files.items()
        if not (
            path.startswith("adapter_")
            or LICENCE.fullmatch(path)
            or CONFIG_FILE.search(path)
            or matches(ignored, path)
        )
    }
    rest = [path for path in found.left_out if path != _TRAINED_IN_FULL or matches(ignored, path)]
    unknown = (
        each for path in rest if not matches(ignored, path) for each in _maybe_weights(folder, path, read)
    )
    if unknown_paths := [path for path in unknown if not matches(ignored, path)]:
        raise InputError(
            f"{some(unknown_paths)} beside {adapter.shown} may hold weights that were trained with it, "
            "and prep cannot merge them.\n"
            f"If the model does without them, add lora_ignore={printable(','.join(unknown_paths[:_NAMED]))}"
        )
    weights = read_checkpoint(folder, _TRAINED_IN_FULL) if len(rest) < len(found.left_out) else None
    return Beside(files, weights, rest)


def _maybe_weights(folder: Folder, path: str, read: Collection[str], depth: int = 0) -> Iterator[str]:
    """Yield a file, or those of a subfolder, unless they are notes, a trainer's state or another adapter or model."""
    name, slash, rest = path.partition("/")
    if not slash:
        if not (_NO_WEIGHTS.fullmatch(name) or f"{folder.shown}/{name}" in read or _is_adapter(folder, name)):
            yield name
    elif not _OF_THE_RUN.fullmatch(name) and depth < _DEPTH:
        inner = folder.subfolder(name)
        if rest or not (name + MANIFEST in folder.names or _is_another_model(inner)):
            below = [rest] if rest else [*inner.names, *(f"{each}/" for each in inner.subfolders)]
            yield from (
                f"{name}/{found}" for each in below for found in _maybe_weights(inner, each, read, depth + 1)
            )


def _is_another_model(folder: Folder) -> bool:
    return is_output(folder) or ADAPTER_CONFIG in folder.names or is_transformer(folder)


def _is_adapter(folder: Folder, name: str) -> bool:
    """Tell whether a file is a LoRA of its own, as the same one in another layout is."""
    with contextlib.suppress(InputError):
        if name.endswith((SUFFIX, *TORCH_SUFFIXES)):
            names = [tensor.name for tensor in read_checkpoint(folder, name).tensors]
            return name.startswith("adapter_model.") or (
                any(map(is_adapter_tensor, names))
                and all(is_adapter_tensor(n) or n.endswith(".alpha") for n in names)
            )
    return False
