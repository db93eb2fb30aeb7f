"""Plans GGUF variants: the type and the file of each tensor, and the metadata that they share."""

from __future__ import annotations

import functools
import glob
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prep.checkpoints.cards import card_inputs, card_of
from prep.checkpoints.folders import read_json
from prep.checkpoints.inputs import reading_stats
from prep.checkpoints.model import Model
from prep.checkpoints.tokenizer_files import GENERATION, is_tokenizer_file
from prep.core.errors import InputError, SettingsError
from prep.core.settings import matches
from prep.core.threads import grouped
from prep.core.untrusted import printable, some
from prep.engine.job import Target
from prep.ggml.architectures import hyperparameters
from prep.ggml.mixes import FLOAT_TYPES, MIXES
from prep.ggml.placement import EMBEDDING, HEAD, UNUSED, Placements
from prep.ggml.writing import TensorInfo, encode_header, encode_metadata
from prep.quant.gguf.ollama import go_template, modelfile
from prep.quant.weights import Weight

if TYPE_CHECKING:
    from prep.quant.gguf.vocabulary import GgufVocabulary
    from prep.quant.planning import ConvertSettings

SUFFIX = ".gguf"
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
"""From the keys of generation_config.json to those below `general.sampling`."""
_NAMES_WITH_EFFECT = re.compile(r"(?i)(?<=phi)-?(?=3)|(?<=modern)-(?=bert)")
"""llama.cpp changes its tokenizer if `general.name` has one of these words."""


@dataclass(frozen=True)
class SharedMetadata:
    """What all variants say about the model, less the tokens once they are encoded."""

    encoded: list[bytes]
    template: str | None
    stops: list[str]
    sampling: dict[str, float]
    strips_like_phi3: bool
    warnings: list[str]


class GgufSource:
    """A model's weights in the order of a GGUF file. Making one checks them and the config, but not the tokenizer."""

    def __init__(self, model: Model, weights: Sequence[Weight]) -> None:
        self.model, self.weights = model, {weight.name: weight for weight in weights}
        config, files = model.only.read_config(), model.companions.files
        if "model_type" not in config or "config.json" not in files:
            raise InputError(
                f"A GGUF file holds a model's config and tokenizer, and {model.shown} has no config.json of "
                "transformers.\nGive the model's own folder, or its config and tokenizer with base_model=FOLDER."
            )
        self.hyperparameters = hyperparameters(config, model.shown)
        if "tokenizer.json" not in files:
            raise InputError(
                f"A GGUF file holds the model's tokenizer, and {model.shown} has no tokenizer.json.\n"
                "Give one with tokenizer=FOLDER. transformers' save_pretrained writes it from the other forms."
            )
        placements = Placements(self.hyperparameters)
        self.tensors = placements.by_tensor({weight.name: weight.shape for weight in weights}, model.shown)
        """The placements that fill each tensor, by its name."""
        self.shapes = {name: placements.shapes[name] for name in self.tensors}
        if integers := [
            weight.name for weight in weights if not (weight.floating or UNUSED.fullmatch(weight.name))
        ]:
            raise InputError(f"{model.shown} has integers without a scale in {some(integers)}.")

    def check_tokenizer(self) -> None:
        """Raise if llama.cpp cannot tokenize as the model does. An up-to-date rerun saves the time of this."""
        assert self.metadata

    @functools.cached_property
    def metadata(self) -> SharedMetadata:
        from prep.quant.gguf.vocabulary import read_vocabulary  # it needs numpy, through the gguf package

        model, files, name = (
            self.hyperparameters,
            self.model.companions.files,
            self.hyperparameters.architecture.name,
        )
        vocabulary = read_vocabulary(files, model.config, model["vocab_size"])
        sampling = _sampling(read_json(files[GENERATION]) if GENERATION in files else {})
        template, warnings = _ollamas_template(vocabulary), [*model.warnings, *vocabulary.warnings]
        if template is None and "tokenizer.chat_template" in vocabulary.metadata:
            warnings.append(
                "The chat template has no equal in Go, so the Modelfile has no TEMPLATE. "
                "Add one for releases of Ollama that cannot run Jinja."
            )
        keys = {
            **_licence_and_bases(card_of(self.model, "")["card"]["metadata"]),
            **{f"general.sampling.{key}": value for key, value in sampling.items()},
            **{f"{name}.{key}": value for key, value in model.metadata.items()},
            **vocabulary.metadata,
        }
        return SharedMetadata(
            encode_metadata(keys),
            template,
            vocabulary.stops,
            sampling,
            vocabulary.strips_like_phi3,
            warnings,
        )


def _licence_and_bases(card: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the metadata that a model folder's card would have."""

    def listed(key: str) -> list[str]:
        return [card[key]] if isinstance(card.get(key), str) else card.get(key, [])

    found: dict[str, Any] = {
        "general.license": " AND ".join(listed("license")),
        "general.license.name": " AND ".join(listed("license_name")),
        "general.license.link": next((each for each in listed("license_link") if "://" in each), ""),
        "general.base_model.count": len(listed("base_model")),
    }
    for number, base in enumerate(listed("base_model")):
        organization, _, name = base.partition("/")
        own = {"name": name, "organization": organization, "repo_url": f"https://huggingface.co/{base}"}
        found |= {f"general.base_model.{number}.{key}": value for key, value in own.items()}
    return {key: value for key, value in found.items() if value}


def _sampling(generation: Mapping[str, Any]) -> dict[str, float]:
    given = {name: generation.get(key) for key, name in _SAMPLING.items()}
    return {
        name: int(value) if name == "top_k" else float(value)
        for name, value in given.items()
        if isinstance(value, int | float) and 0 <= value < 2**31
    }


def _ollamas_template(vocabulary: GgufVocabulary) -> str | None:
    jinja, adds_bos = (
        vocabulary.metadata.get(f"tokenizer.{key}") for key in ("chat_template", "ggml.add_bos_token")
    )
    return go_template(jinja, vocabulary.roles, bool(adds_bos)) if jinja else None


@dataclass(frozen=True, eq=False)
class GgufPlan:
    """One variant."""

    variant: str
    source: GgufSource
    name: str
    """The artifact's, and the stem of its files."""
    files: Mapping[str, Sequence[TensorInfo]]
    left: Mapping[str, str]
    """Why each matrix of a quantised variant that holds floats does."""

    @functools.cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        return {tensor.name: tensor for tensors in self.files.values() for tensor in tensors}

    @functools.cached_property
    def types(self) -> dict[str, str]:
        """The ggml type of each weight, by its name in transformers."""
        return {
            each.weight: self.tensors[name].type for name, own in self.source.tensors.items() for each in own
        }

    def header(self, file: str) -> bytes:
        """Encode a file's header. Only the first of a split set has the metadata."""
        number, shared = list(self.files).index(file), self.source.metadata
        name = _NAMES_WITH_EFFECT.sub(" ", self.name.removesuffix(f"_{self.variant}"))
        general = {
            "general.architecture": self.source.hyperparameters.architecture.name,
            "general.type": "model",
            "general.name": f"{name} (Phi-3)" if shared.strips_like_phi3 else name,
            "general.file_type": MIXES[self.variant].file_type,
            "general.quantization_version": 2,
        }
        split = {"split.no": number, "split.count": len(self.files), "split.tensors.count": len(self.tensors)}
        metadata = [] if number else encode_metadata(general) + shared.encoded
        return encode_header(
            metadata + encode_metadata(split if len(self.files) > 1 else {}), self.files[file]
        )

    def modelfile(self) -> tuple[str, bytes]:
        shared = self.source.metadata
        ending = f"-*-of-{len(self.files):05d}" * (len(self.files) > 1) + SUFFIX
        text = modelfile(self.name, ending, shared.template, shared.stops, shared.sampling)
        return _modelfile_name(self.name), text

    def describe(self) -> list[str]:
        """List the matrices' types, for a dry run."""
        return [
            f"{self.variant}: {each.name}: {each.type}"
            for each in self.tensors.values()
            if len(each.shape) > 1
        ]

    def target(self, settings: ConvertSettings) -> Target:
        model = self.source.model
        read = (
            blob
            for path, blob in model.companions.files.items()
            if is_tokenizer_file(path) or path == GENERATION
        )
        return Target(
            self.name,
            settings.of(self.variant),
            [*model.only.inputs(model.only.config, *read), *card_inputs(model)],
            files=[_modelfile_name(self.name), *self.files],
            patterns=[f"{glob.escape(self.name)}-[0-9]*-of-[0-9]*{SUFFIX}"] if settings.shard_size else [],
            size=sum(tensor.bytes for tensor in self.tensors.values()),
        )

    def stats(self, errors: Mapping[str, float]) -> dict[str, Any]:
        """Return the figures of the manifest, given each quantised tensor's relative error."""
        source, tensors = self.source, self.tensors.values()
        stats: dict[str, Any] = reading_stats(source.model.checkpoints) | {
            "variant": self.variant,
            "architecture": source.hyperparameters.architecture.name,
            "tensors": len(tensors),
            "tensor_bytes": sum(tensor.bytes for tensor in tensors),
            "values": sum(math.prod(tensor.shape) for tensor in tensors),
            "types": dict(Counter(tensor.type for tensor in tensors).most_common()),
            "source_bytes": sum(tensor.bytes for tensor in source.model.only.tensors),
            "dequantised": sum(weight.encoding is not None for weight in source.weights.values()),
            "quantised": len(errors),
            "left": [list(pair) for pair in Counter(self.left.values()).items()],
            "errors": [[name.removesuffix(".weight"), error] for name, error in errors.items()],
        }
        if errors:
            stats |= {"mean_error": sum(errors.values()) / len(errors), "max_error": max(errors.values())}
        if unused := [name for name in source.weights if UNUSED.fullmatch(name)]:
            stats["left_out"] = list(
                dict.fromkeys(
                    re.sub(r"(?<=tower\.).*|(?<=projector\.).*|[0-9]+", "*", each) for each in unused
                )
            )
        if warnings := [*stats.get("input_warnings", ()), *source.metadata.warnings]:
            stats["input_warnings"] = warnings
        return stats


def plan_gguf(variant: str, name: str, source: GgufSource, settings: ConvertSettings) -> GgufPlan:
    if not name.isprintable():
        raise SettingsError(f"A Modelfile cannot name the file {printable(name)}. Choose another with name.")
    model, mix = source.hyperparameters, MIXES[variant]
    tensors = [TensorInfo(each, "F32", (len(values),)) for each, values in model.rope_factors.items()]
    left, head = {}, HEAD if HEAD in source.shapes else EMBEDDING
    for tensor, shape in source.shapes.items():
        kind, weights = mix.type_of(tensor, shape, model, tensor == head), source.tensors[tensor]
        own = [source.weights[each] for each in dict.fromkeys(placement.weight for placement in weights)]
        if kind != "F32" and any(matches(settings.exclude, each) for weight in own for each in weight.names):
            stored = {"BF16" if weight.encoding else weight.dtype for weight in own}
            kind, left[tensor] = next((each for each in FLOAT_TYPES if each in stored), "F32"), "in exclude"
        elif kind == "F16" != mix.base:
            left[tensor] = "a width that is no multiple of 32"
        tensors.append(TensorInfo(tensor, kind, shape))
    parts = list(grouped(tensors, lambda each: each.bytes, settings.shard_size or 2**63))
    files = {f"{name}-{n:05d}-of-{len(parts):05d}{SUFFIX}": each for n, each in enumerate(parts, 1)}
    return GgufPlan(variant, source, name, files if len(parts) > 1 else {name + SUFFIX: tensors}, left)


def _modelfile_name(artifact: str) -> str:
    return f"{artifact}.Modelfile"
