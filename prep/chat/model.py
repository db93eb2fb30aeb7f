"""What the tasks that read chats need of a model: its tokenizer, its templates, and whether its rows may be packed.

The files are read as transformers' AutoTokenizer would. For an uncommon class of tokenizer, it does read them.
"""

import importlib.util
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prep.core.errors import InputError, InputUnavailable, SettingsError, one_line
from prep.core.signatures import misread_by_loaders, saved_text
from prep.core.untrusted import printable
from prep.stores.files import Input
from prep.stores.hub import HubModel
from prep.stores.mirror import ModelFiles, find_model
from prep.tokenizers.tokenizer import Json

TOKENIZER = (
    "tokenizer*",
    "*.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab*",
    "merges.txt",
)
_ALSO_READ = ("config.json", "generation_config.json", "additional_chat_templates/tool_use.jinja")


@dataclass(frozen=True)
class ChatModel:
    files: ModelFiles
    template: Input | None

    @property
    def inputs(self) -> list[Input]:
        """Everything that shapes the ids and masks."""
        names = () if self.files.commit else _ALSO_READ
        more = [self.files.input_of(name) for name in names if (self.files.folder / name).is_file()]
        return [*self.files.inputs, *filter(None, [self.template]), *more]

    def template_text(self) -> str | None:
        return _template_text(self.template.path) if self.template else None


def chat_model(model: str | None, chat_template: str | None, pins: Mapping[str, str]) -> ChatModel:
    if not model:
        raise SettingsError(
            "Say which model the samples are for, as in model=HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    files = find_model(model, "tokenizer_config.json", TOKENIZER, pins)
    return ChatModel(files, Input.of_file(chat_template, "model") if chat_template else None)


def _template_text(path: str) -> str:
    text = re.sub("\r\n?", "\n", saved_text(Path(path).read_bytes(), path))
    if "messages" not in text or "{%" not in text or text.lstrip().startswith(('{"', "{\n")):
        raise InputError(f"{path} is not a chat template. Expected a Jinja file with a loop over `messages`.")
    return text


_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2_SPLIT = {"type": "Split", "pattern": {"Regex": _QWEN2_WORDS}, "behavior": "Isolated", "invert": False}
_END_OF_TEXT = "<|endoftext|>"
_SETTINGS_FOR_TRANSFORMERS = ("auto_map", "split_special_tokens", "add_prefix_space", "fix_mistral_regex")
_TOKEN_FLAGS = ("content", "lstrip", "rstrip", "single_word", "normalized")


@dataclass(frozen=True)
class KnownClass:
    """A tokenizer class of transformers whose effect on a tokenizer.json is known."""

    model_types: tuple[str | None, ...]
    """With other types of model, AutoTokenizer may choose another class."""
    steps: Json
    """The parts of the file that it replaces. If there are any, it also builds a plain BPE model."""
    defaults: dict[str, str]


_AS_SAVED = KnownClass(
    (None, "llama", "gpt_oss", "glm4", "glm4_moe", "smollm3", "deepseek_v3", "lfm2"), {}, {}
)
KNOWN_CLASSES = {
    "PreTrainedTokenizer": _AS_SAVED,
    "TokenizersBackend": _AS_SAVED,
    "GPT2Tokenizer": KnownClass(
        (None, "llama", "gpt2"),
        {"normalizer": None, "pre_tokenizer": _BYTE_LEVEL, "decoder": _BYTE_LEVEL},
        dict.fromkeys(("unk_token", "bos_token", "eos_token"), _END_OF_TEXT),
    ),
    "Qwen2Tokenizer": KnownClass(
        (None, "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
        {
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {
                "type": "Sequence",
                "pretokenizers": [_QWEN2_SPLIT, _BYTE_LEVEL | {"use_regex": False}],
            },
            "decoder": _BYTE_LEVEL,
        },
        dict.fromkeys(("unk_token", "eos_token", "pad_token"), _END_OF_TEXT),
    ),
}


@dataclass(frozen=True)
class SavedTokenizer:
    spec: Json | None
    """The tokenizer.json that gives the ids. None if only `loaded` can."""
    named: dict[str, str]
    """The special tokens by name, such as `eos_token`. Templates read them."""
    templates: dict[str, str]
    sanitizes: bool
    """Whether transformers encodes a special token inside a turn as ordinary text."""
    loaded: Any = None
    why_loaded: str = ""


def read_tokenizer(model: ModelFiles, trust_remote_code: bool) -> SavedTokenizer:
    found = _read_directly(model)
    files = _load(model, trust_remote_code, found) if isinstance(found, str) else found
    if files.templates:
        return files
    # A multimodal model may keep its template with its processor.
    return replace(files, templates=_by_name(model_json(model, "chat_template.json").get("chat_template")))


def generation_stop_ids(model: ModelFiles) -> list[int]:
    """Return the ids at which the model's `generate` stops."""
    config = model_json(model, "generation_config.json") or model_json(model, "config.json")
    given = config.get("eos_token_id")
    return [each for each in (given if isinstance(given, list) else [given]) if isinstance(each, int)]


def _read_directly(model: ModelFiles) -> SavedTokenizer | str:
    """Read the files, or return the reason why transformers must."""
    config = model_json(model, "tokenizer_config.json")
    name, model_type = str(config.get("tokenizer_class")), model_json(model, "config.json").get("model_type")
    known = KNOWN_CLASSES.get(name.removesuffix("Fast"))
    if not known or model_type not in known.model_types:
        return f"its class is {name}" + f", for a model of type {model_type}" * bool(known)
    if setting := next(filter(config.get, _SETTINGS_FOR_TRANSFORMERS), None):
        return f"it sets {setting}"
    spec = model_json(model, "tokenizer.json")
    if not isinstance(spec.get("model"), dict) or (known.steps and "merges" not in spec["model"]):
        return "it has no usable tokenizer.json"
    added = {token["id"]: token for token in spec.get("added_tokens") or ()}
    if (declared := config.get("added_tokens_decoder")) is None:
        config |= model_json(model, "special_tokens_map.json")
        same = not _file(model, "added_tokens.json")
    else:
        same = len(declared) == len(added) and all(
            token.get(flag) == added.get(int(number), {}).get(flag)
            for number, token in declared.items()
            for flag in _TOKEN_FLAGS
        )
    named, unnamed = _special_tokens(known.defaults | config)
    if not same or {*named.values(), *unnamed} - {token["content"] for token in added.values()}:
        return "its settings add tokens to its tokenizer.json"
    if known.steps:
        bpe = {"type": "BPE", "vocab": spec["model"]["vocab"], "merges": spec["model"]["merges"]}
        spec |= known.steps | {"model": bpe}
    return SavedTokenizer(spec, named, _templates(model, config), bool(config.get("sanitize_control_tokens")))


def _special_tokens(config: Json) -> tuple[dict[str, str], list[str]]:
    """Return the special tokens that have a name, and the others."""

    def text(token: Any) -> Any:
        return token.get("content") if isinstance(token, dict) else token

    named, unnamed = {name: token for name, token in config.items() if name.endswith("_token")}, list[str]()
    for key in ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(more := config.get(key) or [], dict):
            named |= more
        else:
            unnamed += map(text, more)
    return {name: text(token) for name, token in named.items() if isinstance(text(token), str)}, unnamed


def _templates(model: ModelFiles, config: Json) -> dict[str, str]:
    if default := _file(model, "chat_template.jinja"):
        if model.commit is None and misread_by_loaders(default.name, default.read_bytes()):
            raise InputError(
                f"Save {default} as UTF-8 without a byte-order mark, which transformers would put into every prompt."
            )
        paths = {"default": default, "tool_use": _file(model, "additional_chat_templates/tool_use.jinja")}
        return {name: _read(path, lambda: path.read_text("utf-8")) for name, path in paths.items() if path}  # noqa: B023
    return _by_name(config.get("chat_template"))


def _by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    return {"default": templates} if templates and isinstance(templates, str) else dict(templates or {})


def _load(model: ModelFiles, trust_remote_code: bool, why: str) -> SavedTokenizer:
    if importlib.util.find_spec("transformers") is None:
        raise SettingsError(
            f"Only transformers can load the tokenizer of {model.name}: {why}.\nRun pip install transformers."
        )
    from transformers import AutoTokenizer

    try:
        loaded: Any = AutoTokenizer.from_pretrained(
            model.folder if model.remote else model.name,
            revision=model.commit,
            trust_remote_code=trust_remote_code,
        )
    except Exception as error:  # transformers raises many kinds
        raise InputError(f"Cannot load the tokenizer of {model.name}: {printable(one_line(error))}") from None
    backend = getattr(loaded, "backend_tokenizer", None)
    plain = type(loaded).__module__.startswith("transformers.") and not loaded.split_special_tokens
    return SavedTokenizer(
        json.loads(backend.to_str()) if backend and plain else None,
        {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)},
        _by_name(loaded.chat_template),
        bool(getattr(loaded, "sanitize_control_tokens", False)),
        loaded,
        why,
    )


def _file(model: ModelFiles, name: str) -> Path | None:
    if (path := model.folder / name).is_file():
        return path
    if model.commit is None:
        return None
    try:
        return HubModel(model.name, model.commit).optional_file(name)
    except InputUnavailable:
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:  # the cache is then all there is, for transformers too
            return None
        raise


def model_json(model: ModelFiles, name: str) -> Json:
    if not (path := _file(model, name)):
        return {}
    content = _read(path, lambda: json.loads(path.read_bytes()))
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no JSON object. Copy or fetch it again.")
    return content


def _read(path: Path, read: Callable[[], Any]) -> Any:
    try:
        return read()
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {error}. Copy or fetch it again.") from None


_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "indexed_attention", "attention"}
_POSITIONS = re.compile("rope|rotary")
_PLAIN_TYPES = re.compile(
    "(llama4?|mistral|ministral3?|mixtral|qwen[23]|qwen3_vl|gemma[234]?n?|phi3?)(_moe)?(_text)?|gpt2|gpt_bigcode|opt"
)
"""transformers builds these of attention alone, whatever else their config says or leaves out."""
_SIZE_WORDS = frozenset(
    """activation altup attention attn base block blocks channels chunk ctx decoder dense dim dropout emb embd embed
    embedding embeddings end every expert experts factor ffn first floor freq full global group groups head heads
    hidden index indexer inner input inputs interleave intermediate interval k key kv laurel layer layers len length
    limit local logit logits lora max mlp model moe mtp multiple multiplier n nextn no nope norm num of only original
    output pattern per position positions pre predict prefix pretraining proj q qk query rank replace rope rotary routed
    routing scalar scale scaling seq sequence shared size sliding softcapping sparse sparsity start step swiglu theta
    tok token tokens topk tp types v value vocab window word zero ep architectures initial context to keep""".split()  # noqa: SIM905
)
"""The words in the settings of attention, feed-forward and embedding layers."""
_NOT_A_SIZE = re.compile(r"(^_|_ids?$|_types$)")


def why_samples_meet(config: Mapping[str, Any]) -> str | None:
    """Return why a model is not known to keep the samples of a packed row apart, or None if it is.

    Trainers mark a boundary by positions that start again. Attention that takes such positions honours it. A state
    or a convolution runs on, so each size that the config sets must belong to a kind of layer that is understood.
    """
    outer, config = config, config.get("text_config") or config
    if others := sorted({*map(str, config.get("layer_types") or ())} - _PLAIN_LAYERS):
        return f"it has layers of the type {others[0]}"
    if _PLAIN_TYPES.fullmatch(str(config.get("model_type"))) and not outer.get("auto_map"):
        return None
    if "vision_config" in outer:  # Qwen2-VL, for one, makes positions of its own
        return "it is multimodal, and not known to take its positions from the trainer"
    for name, value in config.items():
        is_size = type(value) in (int, list) and value and not _NOT_A_SIZE.search(name)
        if is_size and not _SIZE_WORDS.issuperset(name.split("_")):
            return f"its config sets {name}, which is no part of an attention or feed-forward layer"
    if not any(map(_POSITIONS.search, config)) or config.get("alibi") or config.get("is_encoder_decoder"):
        return "its attention is not known to start again at position 0"
    return None
