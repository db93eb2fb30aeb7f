"""Opens the models that `evaluate` compares, in any form that prep writes, and checks that their ids agree.

Opening reads headers and imports nothing heavy. `Candidate.stored` asks transformers.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prep.checkpoints.architectures import Config
from prep.checkpoints.checkpoint import locate
from prep.checkpoints.folders import Blob, read_json
from prep.checkpoints.inputs import open_inputs
from prep.checkpoints.model import ADAPTER_CONFIG, VOCABULARY, Model, find_companions
from prep.checkpoints.names import SUFFIX, is_index
from prep.checkpoints.tokenizer_files import id_difference, is_tokenizer_file, token_ids, tokenizer_in
from prep.core.errors import InputError, SettingsError
from prep.core.secrets import redact
from prep.core.settings import is_hub_id
from prep.core.untrusted import printable, some
from prep.engine.claim import pinned_commits
from prep.engine.job import Job
from prep.engine.lineage import by_hash
from prep.engine.manifest import manifests_in
from prep.ggml import model as gguf
from prep.ggml.header import Skipped
from prep.inference.stored import StoredModel
from prep.quant.accounting import weights_of
from prep.quant.experts import restacked
from prep.stores.files import Input, is_http, without_query
from prep.stores.store import open_store

Files = Mapping[str, Blob]
_CONFIG = "config.json"
_NOT_FOR_A_BARE_FILE = ("quantization_config", "compression_config")


@dataclass(frozen=True)
class Candidate:
    shown: str
    bytes: int
    """Those of its files of weights."""
    inputs: Sequence[Input]
    stored: Callable[[], StoredModel]
    other_token: Callable[[Files], str | None]
    """Describes a token that has another id in it than in a tokenizer, if there is one."""
    roundings: Callable[[], Mapping[str, Any]] = dict
    """Returns the `InputRounding` of each weight that has one."""


@dataclass(frozen=True)
class ComparedModels:
    candidates: dict[str, Candidate]
    """By location."""
    companions: Files
    """The tokenizer that makes the samples, and the config for the models that have none."""

    @property
    def inputs(self) -> list[Input]:
        found = [entry for each in self.candidates.values() for entry in each.inputs]
        return list(dict.fromkeys([*found, *_read_companions(self.companions)]))


def variants_at(location: str) -> list[str]:
    """List the variants in an `out` of `convert`, largest first. Any other location stands for itself."""
    if is_hub_id(location) or is_http(location) or (store := open_store(location)).stat():
        return [location]
    found = []
    for made in sorted(manifests_in(location), key=lambda made: (-made.bytes, made.name)):
        names = [each.path for each in made.files if each.path.endswith((SUFFIX, ".gguf"))]
        if made.task == "convert" and "variant" in made.stats and names:
            found.append(store.locate(min(names).partition("/")[0]))
    return found or [location]


def open_comparison(
    locations: Sequence[str],
    job: Job,
    base_model: str | None,
    tokenizer: str | None,
    state: str | None,
    strip: str | None,
) -> ComparedModels:
    """Open the reference, which is the first location, and the others."""
    pins, locations = pinned_commits(job.out), list(dict.fromkeys(locations))
    others = [each for each in locations if ".gguf" not in os.path.basename(without_query(each)).lower()]
    opened = open_inputs(others, job, state, strip, beside=True) if others else []
    models = dict(zip(others, opened, strict=True))
    donors = [model.companions.files for model in opened]
    if base_model:
        donors.insert(0, find_companions(locate(base_model, pins, [_CONFIG])[0]).files)
    if (companions := next((each for each in donors if _CONFIG in each), None)) is None:
        raise SettingsError(
            f"{redact(locations[0])} has no config.json. Name a model with its config and tokenizer, as in "
            "base_model=HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    config = {
        key: value for key, value in read_json(companions[_CONFIG]).items() if key not in _NOT_FOR_A_BARE_FILE
    }
    words = tokenizer_in(tokenizer, pins) if tokenizer else next(filter(_has_tokenizer, donors), companions)
    companions = {name: blob for name, blob in companions.items() if not is_tokenizer_file(name)}
    companions |= {name: blob for name, blob in words.items() if is_tokenizer_file(name)}
    candidates = {
        each: _of_model(models[each], config) if each in models else _of_gguf(each, pins, config)
        for each in locations
    }
    return ComparedModels(candidates, companions)


def _has_tokenizer(files: Files) -> bool:
    return any(map(VOCABULARY.fullmatch, files))


def _read_companions(files: Files) -> list[Input]:
    return by_hash(blob.input for name, blob in files.items() if name == _CONFIG or is_tokenizer_file(name))


def _of_model(model: Model, config: Config) -> Candidate:
    checkpoint, files = model.only, model.companions.files
    if ADAPTER_CONFIG in files:
        raise InputError(
            f"{model.shown} holds an adapter. Merge it first, with task=convert lora={model.shown}."
        )

    def stored() -> StoredModel:
        own = checkpoint.read_config() if _CONFIG in files else config
        return StoredModel.of(model.shown, own, weights_of(checkpoint))

    def roundings() -> Mapping[str, Any]:
        from prep.inference.activations import input_roundings

        found = input_roundings(checkpoint, weights := weights_of(checkpoint))
        for name, stack in restacked(checkpoint.read_config(), weights).items():
            if own := [found.pop(each.name) for each in stack.matrices if each.name in found]:
                found[name] = own[0]
        return found

    size = sum(blob.size for name, blob in checkpoint.files.items() if not is_index(name))
    inputs = [*checkpoint.inputs(), *_read_companions(files)]
    return Candidate(model.shown, size, inputs, stored, lambda ours: id_difference(ours, files), roundings)


def _of_gguf(location: str, pins: Mapping[str, str], config: Config) -> Candidate:
    file, shown = gguf.open_model(location, pins), redact(location)
    if not file.tensors:
        raise InputError(f"{shown} holds no tensors.")

    def other_token(ours: Files) -> str | None:
        listed = file.metadata.get("tokenizer.ggml.tokens")
        theirs = listed.strings() if isinstance(listed, Skipped) else list(map(str, listed or ()))
        for token, number in token_ids(ours).items():
            if number >= len(theirs) or "\0" in token:  # for which llama.cpp has no place
                continue
            # Converters write the spaces of added tokens in either way.
            if theirs[number].replace("▁", " ") != token.replace("▁", " "):
                return printable(
                    f"the id {number:,} is {token} in the first and {theirs[number]} in the second"
                )
        return None

    size = sum({each.file.input.path: each.file.size for each in file.tensors}.values())
    return Candidate(
        shown, size, by_hash(file.inputs), lambda: _stored_gguf(file, shown, config), other_token
    )


def _stored_gguf(file: gguf.GgufModel, shown: str, config: Config) -> StoredModel:
    """Give a GGUF file's tensors the names of transformers. Raise unless llama.cpp would run it as the config says."""
    from prep.ggml.architectures import hyperparameters
    from prep.ggml.placement import EMBEDDING, HEAD, GgufWeights
    from prep.inference.runner import skeleton_for

    if isinstance(text := config.get("text_config"), dict):  # the file has the language model alone
        config = {"model_type": f"{config.get('model_type')}_text", **text}
    # llama.cpp's converter drops the rows that only pad the vocabulary.
    if table := next((each for each in file.tensors if each.name == EMBEDDING and each.dimensions), None):
        config = {**config, "vocab_size": table.dimensions[-1]}
    model = hyperparameters(config, shown)
    assumed = {f"{model.architecture.name}.rope.freq_base": 1e4}  # by llama.cpp, if the file is silent
    weights = GgufWeights(replace(file, metadata=assumed | file.metadata), model)
    if differences := weights.other_settings():
        raise InputError(
            f"{shown} is another model than the reference's config describes: {some(differences)}."
        )
    shapes = dict(skeleton_for(config, shown).shapes)
    if HEAD not in weights.tensors:
        config = {**config, "tie_word_embeddings": True}
        del shapes["lm_head.weight"]
    places = {name: weights.find(name, shape) for name, shape in shapes.items()}
    if lacking := [f"{name} {list(shapes[name])}" for name, each in places.items() if not each]:
        raise InputError(
            f"{shown} has no tensor for {some(lacking)}, which the reference's config describes."
        )
    used = {each.tensor for own in places.values() for each in own}
    if unused := [name for name in weights.tensors if name not in used and name not in model.rope_factors]:
        raise InputError(f"{shown} has tensors that the reference's config has no place for: {some(unused)}.")
    return StoredModel(shown, config, shapes, lambda name: weights.read(name, shapes[name]))
