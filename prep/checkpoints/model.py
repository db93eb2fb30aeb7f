"""Opens a whole model: one checkpoint or a pipeline of several, and the files that go with the weights.

Only what a loader reads is copied with the weights, and the licence.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from prep.checkpoints.checkpoint import (
    EVERYTHING,
    Checkpoint,
    StateChoice,
    checkpoint_sets,
    locate,
    read_checkpoint,
)
from prep.checkpoints.folders import (
    Blob,
    Folder,
    HubFolder,
    read_json,
    required_blob,
    rewritten,
    with_content,
)
from prep.checkpoints.names import STANDARD_STEMS, SUFFIX, torch_sets
from prep.checkpoints.readers.states import TOP
from prep.core.errors import InputError
from prep.core.secrets import redact
from prep.core.signatures import HTML_PAGE, LFS_POINTER, identify_file, misread_by_loaders, saved_text
from prep.core.untrusted import printable, some
from prep.engine.job import Job
from prep.engine.manifest import SUFFIX as MANIFEST
from prep.stores.files import Input

PIPELINE_INDEX = "model_index.json"
MODULES = "modules.json"
ADAPTER_CONFIG = "adapter_config.json"
_ROUTES = "router_config.json"

VOCABULARY = re.compile(
    r"(tokenizer(\.[\d.]+)?|added_tokens|tekken|encoder)\.json|(merges|dict)\.txt|bpe\.codes"
    r"|(entity_|target_)?vocab(-src|-tgt)?\.(json|txt|bpe)|.*\.(spm|tiktoken|tokenizer)"
    r"|.*(tokenizer|tiktoken|piece|spm|bpe|vocab).*\.model(\.v\d\w*)?"
)
TOKENIZER_SETTINGS = re.compile(r"(tokenizer_config|special_tokens_map)\.json")
TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")
LICENCE = re.compile(
    r"(?i)(?!.*(key|token|secret|server))([\w -]+[-_ ])?(licen[cs]es?|notices?|copying|copyright|use[-_]policy)"
    r"([-_][\w-]+(\.\d+)?|\.(apache|mit|model|code))?(\.(txt|md|rst|pdf|html))?"
)
_SETTINGS = re.compile(
    r"(config|configuration|params|modules|(modular_)?model_index|config_sentence_transformers|normalizer|alphabet"
    r"|byte_maps|emoji|idf|word_pronunciation|word_shape|speaker_embeddings_path)\.json"
    r"|(generation|(video_|audio_)?(pre)?processor|feature_extractor|audio_tokenizer|adapter|scheduler|guider|modular"
    r"|quantize|quantization|(hf_)?quant|open_clip|router|sentence_[\w-]+|cnn|lstm|wordembedding"
    r"|(phrase|whitespace)tokenizer)_config\.json"
)
_MORE_WEIGHTS = re.compile(r"spk_dict\.pt|(head|readout)\.safetensors")
"""What Qwen Omni and Jev read beside their weights."""
_OWN = VOCABULARY, TOKENIZER_SETTINGS, TEMPLATE, LICENCE, _SETTINGS, _MORE_WEIGHTS
_OWN_IN_SUBFOLDER = {
    "additional_chat_templates": r".*\.jinja",
    "custom_generate": r"requirements\.txt",
    "language_model": r"attrs\.json|unigrams\.txt|.*\.(arpa|bin|binary)",
    "speaker_embeddings": r".*\.npy",
    "LICENSES": r".*\.(txt|md)",
}
_PART = re.compile(
    r"\d+_[A-Z]\w*|(vision|speech)-lora|(\w+_)?(tokenizer|processor)"
    r"|((text|image|vision|audio|speech|mm)_)?(encoder|decoder|tower|projector|vae|vocoder|codec)(_\d)?"
)
"""The subfolders that processors and multimodal models read, though no file of theirs lists them."""
_WEIGHT_FILE = re.compile(
    r"((diffusion_)?(pytorch|flax)_|adapter_)?model([.-][\w.-]+)?\.(safetensors|bin|msgpack|onnx|onnx_data)"
    r"(\.[\w.]+\.json)?"
)
_CODE_KEYS = ("auto_map", "custom_pipelines", "type", "types", "_class_name")
_IN_CODE = re.compile(
    r"""["']([\w./-]+)["']|^[ \t]*(?:from +([\w.]+) +)?import +(\(?[\w., ]+)""", re.MULTILINE
)
_NOT_LISTED = re.compile(r"\.(git.*|cache|prep|DS_Store)|__pycache__")
_DEPTH = 3


@dataclass
class Companions:
    files: dict[str, Blob] = field(default_factory=dict)
    """By their paths below the model's folder."""
    left_out: list[str] = field(default_factory=list)
    """Every other file and subfolder."""


def find_companions(root: Folder, rewritten: Collection[str] = ()) -> Companions:
    """Collect what goes with a model. `rewritten` are the paths of the weights that the task itself writes."""
    found, named = Companions(), set[str]()
    converted = {path.rpartition("/")[0] for path in rewritten}
    is_model = any(name in root.names for name in ("config.json", PIPELINE_INDEX, MODULES, ADAPTER_CONFIG))

    def visit(folder: Folder, path: str) -> None:
        named.update(_named_by_code(folder, path))
        also = _OWN_IN_SUBFOLDER.get(path.partition("/")[0])
        has_safetensors = any(name.endswith(SUFFIX) for name in folder.names)
        for name in folder.names:
            if path + name in rewritten or name.endswith(MANIFEST) or _NOT_LISTED.fullmatch(name):
                continue
            if _WEIGHT_FILE.fullmatch(name):
                # transformers applies an adapter that lies beside the model, and fails on its config alone.
                is_adapter = name.startswith("adapter_") and ADAPTER_CONFIG in folder.names
                # Beside weights that are rewritten, others are a stale copy or another variant of them.
                own = is_adapter or (bool(path) and path[:-1] not in converted)
                own &= (
                    SUFFIX in name
                    or not has_safetensors
                    or (is_adapter and f"adapter_model{SUFFIX}" not in folder.names)
                )
            else:
                own = has_own_name(name) or bool(also and re.fullmatch(also, name))
                own |= path + name in named or (name in named and not name.endswith(".py"))
            if own and not name.startswith("."):
                found.files[path + name] = _checked(folder, name)
            else:
                found.left_out.append(path + name)
        modules = module_folders(folder)
        for name in (name for name in folder.subfolders if not _NOT_LISTED.fullmatch(name)):
            own = name in modules or name in _OWN_IN_SUBFOLDER or bool(_PART.fullmatch(name) or also)
            own |= any(each.startswith(f"{path}{name}/") for each in named)
            inner = folder.subfolder(name) if is_model and own and path.count("/") < _DEPTH else None
            if inner and (name in modules or not is_output(inner)):
                visit(inner, f"{path}{name}/")
            else:
                found.left_out.append(f"{path}{name}/")

    visit(root, "")
    return found


def has_own_name(path: str) -> bool:
    """Tell whether a file at the top of a model's folder is one that loaders read, or its licence."""
    return "/" not in path and any(each.fullmatch(path) for each in _OWN)


def module_folders(root: Folder) -> list[str]:
    """List the subfolders that a diffusers pipeline or a sentence-transformers model declares."""
    names: list[object] = []
    if PIPELINE_INDEX in root.names:
        names += read_json(required_blob(root, PIPELINE_INDEX))
    if MODULES in root.names:
        modules = read_json(required_blob(root, MODULES), list)
        names += [str(each.get("path")).partition("/")[0] for each in modules if isinstance(each, dict)]
    if _ROUTES in root.names and isinstance(
        routes := read_json(required_blob(root, _ROUTES)).get("types"), dict
    ):
        names += routes
    return [name for name in root.subfolders if name in names]


def is_output(folder: Folder) -> bool:
    """Tell whether prep writes into a folder, perhaps in this very job."""
    return ".prep" in folder.subfolders or any(name.endswith(MANIFEST) for name in folder.names)


def _named_by_code(folder: Folder, path: str) -> set[str]:
    """List the model's own code: the modules that its configs name, what they import, and the files that they name."""
    waiting = ["generate"] if path == "custom_generate/" else ["pipeline"] * (PIPELINE_INDEX in folder.names)
    if PIPELINE_INDEX in folder.names:
        for component, entry in read_json(required_blob(folder, PIPELINE_INDEX)).items():
            waiting += (f"{component}/{module}" for module in _strings(entry))
    for name in folder.names if any(name.endswith(".py") for name in folder.names) else ():
        if _SETTINGS.fullmatch(name) or TOKENIZER_SETTINGS.fullmatch(name):
            with contextlib.suppress(ValueError, RecursionError):
                classes = _strings(json.loads(_text(required_blob(folder, name))), _CODE_KEYS)
                waiting += (
                    (each.rpartition(".")[0] or each).rpartition("--")[2].replace(".", "/")
                    for each in classes
                )
    found = set[str]()
    while waiting:
        module = waiting.pop()
        for file in f"{module}.py", f"{module}/__init__.py":
            if path + file not in found and (blob := _below(folder, file)):
                found.add(path + file)
                package = file.split("/")[:-1]
                waiting.append("/".join(package))
                for text, source, imported in _IN_CODE.findall(_text(blob)):
                    found.update([text, path + text] if "." in text else [])
                    waiting += _imported(package, source, re.findall(r"[\w.]+", imported))
    return found


def _imported(package: list[str], source: str, names: list[str]) -> Iterator[str]:
    """Yield the paths, less `.py`, that `from source import names` may mean."""
    dots = len(source) - len(source.lstrip("."))
    parts = [*(package[: len(package) + 1 - dots] if dots else []), *filter(None, source.split("."))]
    yield from ("/".join([*parts, *name.split(".")]) for name in names)
    yield "/".join(parts)


def _below(folder: Folder, path: str) -> Blob | None:
    """Follow a path through the listings, so that it cannot lead outside."""
    first, slash, rest = path.partition("/")
    if slash:
        return _below(folder.subfolder(first), rest) if first in folder.subfolders else None
    return folder.blob(first) if first in folder.names else None


def _strings(value: Any, keys: Collection[str] | None = None) -> Iterator[str]:
    """Yield the strings in a JSON value, or with `keys` those at any depth below one of these."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _strings(item, None if keys is None or key in keys else keys)
    elif isinstance(value, list):
        yield from (each for item in value for each in _strings(item, keys))
    elif isinstance(value, str) and keys is None:
        yield value


def _text(blob: Blob) -> str:
    return blob.peek(0, blob.size).decode("utf-8-sig", errors="replace")


def _checked(folder: Folder, name: str) -> Blob:
    """Refuse a failed download, and undo an editor's encoding. A copy of either would fail only in the loader."""
    blob = required_blob(folder, name)
    if blob.remote and isinstance(folder, HubFolder):
        return blob
    what = identify_file(head := blob.peek(0, 64))
    if what == LFS_POINTER or (what == HTML_PAGE and name.endswith((".json", ".model", SUFFIX))):
        raise InputError(f"{blob.shown} is {what}.")
    if not isinstance(folder, HubFolder) and (name.endswith(".jinja") or misread_by_loaders(name, head)):
        return with_content(blob, saved_text(blob.peek(0, blob.size), blob.shown).encode())
    return blob


@dataclass(frozen=True)
class Model:
    shown: str
    checkpoints: list[Checkpoint]
    companions: Companions
    """Empty unless a folder was named."""
    home: str
    """The path or URL of its folder."""
    sources: Sequence[Folder] = field(default=(), repr=False)
    """The model folders that it comes from, with any base model's first."""
    adapters: Sequence[Folder] = field(default=(), repr=False)
    """The folders of the adapters that are merged into it."""

    @property
    def is_pipeline(self) -> bool:
        return bool(self.checkpoints[0].component)

    @property
    def only(self) -> Checkpoint:
        if self.is_pipeline:
            components = dict.fromkeys(each.component for each in self.checkpoints)
            raise InputError(
                f"{self.shown} is a pipeline of several models ({some(components)}), and this takes one. "
                "Name a component's folder."
            )
        return self.checkpoints[0]

    def with_only(self, checkpoint: Checkpoint) -> "Model":
        return replace(self, checkpoints=[checkpoint])

    def with_files(self, files: dict[str, Blob]) -> "Model":
        return replace(self, companions=replace(self.companions, files=files))

    def with_config(self, config: Mapping[str, Any], number: int = 0) -> "Model":
        """Return the model as if one of its checkpoints had another config.json."""
        checkpoints, checkpoint = list(self.checkpoints), self.checkpoints[number]
        if (old := checkpoint.config) is None or config == checkpoint.read_config():
            return self
        new, path = rewritten(old, config), checkpoint.path_of("config.json")
        checkpoints[number] = replace(checkpoint.with_tensors(checkpoint.tensors), new_config=new)
        files = {each: new if each == path else blob for each, blob in self.companions.files.items()}
        return replace(self, checkpoints=checkpoints).with_files(files)

    def inputs(self) -> list[Input]:
        return list(dict.fromkeys(entry for each in self.checkpoints for entry in each.inputs()))

    def lies_in(self, job: Job) -> bool:
        """Tell whether its folder is the job's `out`."""
        if os.path.isabs(self.home) and (out := job.output.store.path):
            return os.path.realpath(self.home) == os.path.realpath(out)
        return self.home == job.url


def open_model(
    location: str,
    pins: Mapping[str, str] | None = None,
    *,
    one_variant: bool = False,
    beside: bool = False,
    selection: StateChoice = EVERYTHING,
) -> Model:
    """Read the headers of a file, a set of shards, a model folder, a pipeline or a hub repository.

    `one_variant` takes one checkpoint from each component, where a pipeline also has `fp16` files or the like.
    `beside` takes the companions of a file's folder too, if that has a config.
    """
    folder, name = locate(location, pins or {})
    checkpoints = [] if name else _components(folder, one_variant, checkpoint_sets, selection)
    if not (name or checkpoints or checkpoint_sets(folder)):
        checkpoints = _components(folder, one_variant, lambda each: torch_sets(each.names), selection)
    checkpoints = checkpoints or [read_checkpoint(folder, name, selection=selection)]
    written = {each.path_of(file) for each in checkpoints for file in each.files}
    whole = name is None or (beside and "config.json" in folder.names)
    return Model(
        redact(location),
        checkpoints,
        find_companions(folder, written) if whole else Companions(),
        folder.shown,
        [folder] if whole else [],
    )


def unused_selection(sources: Sequence[Checkpoint], selection: StateChoice) -> str | None:
    """Describe a `state` or a `strip` that applied to none of these checkpoints."""
    shown, names = some(each.shown for each in sources), some((each.name for each in sources[0].tensors), 3)
    if selection.state not in (None, TOP) and not any(each.origin.state for each in sources):
        return f"state: {shown} is one flat dict of tensors, so there is nothing to choose. It has {names}."
    if selection.strip and not any(each.origin.stripped for each in sources):
        return f"strip: no tensor of {shown} starts with {printable(selection.strip)}. It has {names}."
    return None


def _components(
    root: Folder, one_variant: bool, sets_of: Callable[[Folder], dict[str, str]], selection: StateChoice
) -> list[Checkpoint]:
    if PIPELINE_INDEX not in root.names and sets_of(root):
        return []
    found = []
    for component in module_folders(root):
        folder = root.subfolder(component)
        if PIPELINE_INDEX not in root.names and not is_transformer(folder):
            continue  # sentence-transformers' own modules read no shards or variants, so they are copied
        sets = sets_of(folder)
        stems = sorted(sets, key=lambda stem: (stem not in STANDARD_STEMS, "ema" in stem, stem))
        found += [
            read_checkpoint(folder, sets[stem], component, selection)
            for stem in stems[: 1 if one_variant else None]
        ]
    return found


def is_transformer(folder: Folder) -> bool:
    config = folder.blob("config.json")
    return config is not None and "model_type" in read_json(config)
