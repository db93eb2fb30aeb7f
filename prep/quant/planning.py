"""The keys of `convert`, and the steps that plan it: fit the model, merge adapters, choose layers, name files."""

import glob
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from prep.checkpoints.cards import card_of
from prep.checkpoints.checkpoint import Checkpoint, locate
from prep.checkpoints.configs import CONFIG_DTYPES, plain_companions, plain_config, standard_stem
from prep.checkpoints.fitting import fitted
from prep.checkpoints.folders import Blob
from prep.checkpoints.header import WIDE_FLOATS
from prep.checkpoints.inputs import (
    INPUT_HELP,
    STATE_HELP,
    STRIP_HELP,
    TOKENIZER_HELP,
    chosen_tokenizer,
    file_stem,
    left_out,
    open_input,
    reading_stats,
    unread_by_vllm,
)
from prep.checkpoints.model import ADAPTER_CONFIG, Model, find_companions
from prep.checkpoints.names import SUFFIX, index_name, shard_patterns
from prep.checkpoints.skeletons import with_true_ties
from prep.checkpoints.tokenizer_files import is_tokenizer_file, token_ids, with_files_of, with_template
from prep.checkpoints.trainer_layouts import LAYOUTS, check_tokenizer, layout_or_file
from prep.core.errors import InputError, SettingsError
from prep.core.quantities import parse_size
from prep.core.secrets import redact
from prep.core.settings import (
    Role,
    flag,
    key,
    list_of,
    location,
    location_or_hub,
    matches,
    number,
    one_of,
    parse_pattern,
    positive,
    set_of,
    signed_number,
    text,
)
from prep.engine.claim import pinned_commits
from prep.engine.job import Job, Target
from prep.engine.manifest import Manifest
from prep.ggml.mixes import MIXES
from prep.quant.accounting import weights_of
from prep.quant.experts import with_matrices, with_stacks
from prep.quant.layers import Cast, LayerChoice, Rule, float_type, is_fused_experts, plan_cast
from prep.quant.loaders import check_global_scales
from prep.quant.variant_plan import Destination, VariantPlan
from prep.quant.variants import DEFAULT_VARIANTS, GROUP_SIZE, VARIANTS
from prep.quant.weights import Merged, Weight
from prep.stores.files import Input
from prep.stores.store import open_store

log = logging.getLogger(__name__)

_COMPANIONS = "companions"
_NAME_ENDING = re.compile(
    f"_({'|'.join(n for n, v in VARIANTS.items() if not v.is_served and n != 'fp16')})$"
)
"""What an input's stem loses in its outputs' names. Those of an `_fp16` source keep that."""
_UNCHECKED = "To write the weights as they are all the same, add check_fit=false."
_ALL_VARIANTS = (*VARIANTS, *MIXES)
_DEFAULT_SCALES = (1.0,)
_PEFT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "pytorch_lora_weights.safetensors")


def _group_size(value: Any) -> int:
    if (size := positive(value)) % 8:
        raise SettingsError("it must be a multiple of 8, such as 32, 64 or 128")
    return size


@dataclass(frozen=True)
class ConvertSettings:
    input: str | None = key(None, location_or_hub, INPUT_HELP)
    variants: tuple[str, ...] = key(
        DEFAULT_VARIANTS,
        set_of(one_of(*_ALL_VARIANTS)),
        f"Any of {', '.join(_ALL_VARIANTS)}.",
        Role.SELECTION,
    )
    name: str | None = key(
        None, file_stem, "The outputs' stem. By default the input's, less a trailing _<variant>."
    )
    save_as: str = key(
        "files",
        one_of("files", "model"),
        "`files`, or `model` for folders, out/<variant>/, as with any vLLM variant.",
    )
    shard_size: int | None = key(
        None, parse_size, "Write shards of this size. By default, one file a variant."
    )
    group_size: int | None = key(
        None, _group_size, "For w4a16: how many values of a row share a scale. By default one that fits."
    )
    scale_search: bool | None = key(
        None, flag, "For w4a16, nvfp4a16 and mxfp4a16: search for each group's scale. By default true."
    )
    split_experts: bool | None = key(
        None,
        flag,
        "For vLLM's variants: quantise experts that are one 3-D tensor, one by one. By default true.",
    )
    include: tuple[str, ...] = key((), list_of(parse_pattern), "Also quantise the layers that match.")
    exclude: tuple[str, ...] = key(
        (), list_of(parse_pattern), "Never quantise the tensors that match, or cast them to bf16 or fp16."
    )
    like: str | None = key(None, location_or_hub, "Quantise the layers that this quantised checkpoint has.")
    max_error: float | None = key(
        None, number, "Leave layers whose relative error is above this, such as 0.01."
    )
    state: str | None = key(None, text, STATE_HELP)
    strip: str | None = key(None, text, STRIP_HELP)
    base_model: str | None = key(
        None, location_or_hub, "A model folder or hub id whose config and tokenizer go with these weights."
    )
    tokenizer: str | None = key(None, location_or_hub, TOKENIZER_HELP)
    chat_template: str | None = key(None, location, "A Jinja file to use in place of the model's template.")
    rename: str | None = key(
        None,
        layout_or_file,
        f"Translate a trainer's own tensors: {', '.join(LAYOUTS)}, or a YAML file of rules.",
    )
    check_fit: bool = key(True, flag, "Whether every name and shape of a model folder has to fit its config.")
    lora: tuple[str, ...] = key(
        (), list_of(location_or_hub), "LoRA adapters to merge first, in order: folders, files or hub ids."
    )
    lora_scale: tuple[float, ...] = key(
        _DEFAULT_SCALES, list_of(signed_number), "A factor on the adapters' updates: one, or one for each."
    )
    lora_ignore: tuple[str, ...] = key(
        (), list_of(parse_pattern), "Files beside an adapter, and fields of its header, to leave unread."
    )

    @property
    def safetensors_variants(self) -> list[str]:
        return [each for each in self.variants if each in VARIANTS]

    @property
    def gguf_variants(self) -> list[str]:
        return [each for each in self.variants if each in MIXES]

    @property
    def quantises(self) -> bool:
        """Whether a variant in safetensors does."""
        return not all(VARIANTS[each].is_plain for each in self.safetensors_variants)

    def as_model(self, variant: str) -> bool:
        """Tell whether a variant is written as a model folder. If one has to be, all are but GGUF files."""
        served = (VARIANTS[each].is_served for each in self.safetensors_variants)
        return variant in VARIANTS and (self.save_as == "model" or any(served))

    def of(self, variant: str) -> Self:
        """Return one artifact's settings. Of the keys that choose layers, only `exclude` concerns a cast."""
        if variant in MIXES:
            unused: dict[str, Any] = {"include": (), "like": None, "max_error": None}
            unused |= dict.fromkeys(("group_size", "scale_search", "split_experts"))
            return replace(self, variants=(variant,), save_as="files", **unused)
        kind = VARIANTS[variant]
        own = replace(
            self,
            variants=(variant,),
            name=None if self.as_model(variant) else self.name,
            save_as="model" if self.as_model(variant) else self.save_as,
            group_size=self.group_size if kind.takes_group_size else None,
            scale_search=self.scale_search is not False if kind.has_groups else None,
            split_experts=self.split_experts if kind.is_served else None,
        )
        return replace(own, include=(), like=None, max_error=None) if kind.is_plain else own

    def as_in(self, made: Manifest) -> "ConvertSettings":
        """With the input out of reach, the manifest has the group size, and says if `exclude` changed a cast."""
        if self.gguf_variants:
            return self
        split = made.settings.get("split_experts")
        own = replace(self, split_experts=split) if None in (split, self.split_experts) else self
        chooses = self.group_size is None and VARIANTS[self.variants[0]].takes_group_size
        if chooses and ("group_size" in made.stats or "misfits" not in made.stats):
            return replace(own, group_size=made.stats.get("group_size", GROUP_SIZE))
        return replace(own, exclude=()) if not self.quantises and "exclude" not in made.identity else own


@dataclass(frozen=True)
class PlannedArtifact:
    target: Target
    variant: VariantPlan | None
    companions: Mapping[str, Blob | bytes]
    stats: dict[str, Any] = field(default_factory=dict)


def as_trained(settings: ConvertSettings, model: Model, job: Job, thorough: bool) -> Model:
    """Make the weights and the config fit each other, if they are to be loaded together."""
    together = bool(settings.base_model) or any(map(settings.as_model, settings.variants))
    # GGUF has its own table of every weight, and so needs no word from transformers.
    thorough &= together and bool(settings.safetensors_variants)
    together |= bool(settings.gguf_variants)
    if together and settings.check_fit:
        model = fitted(model, _UNCHECKED, thorough and not model.is_pipeline)
    if together or model.checkpoints[0].origin.is_state_dict:
        model = with_true_ties(model, ask=thorough and settings.check_fit)
    if settings.base_model and not settings.tokenizer:
        # The tokenizer that training saved knows the tokens that it added.
        own = find_companions(locate(settings.input or "", pinned_commits(job.out))[0]).files
        own = {path: blob for path, blob in own.items() if is_tokenizer_file(path)}
        if own and {}.items() < token_ids(model.companions.files).items() < token_ids(own).items():
            model = with_files_of(
                model.with_only(model.only.noting("took the tokenizer beside the input")), own
            )
    return model


def with_adapters(settings: ConvertSettings, model: Model, weights: list[Weight], job: Job) -> Merged:
    """Plan the merge of any adapters, and put the tokenizer that the user chose in the place of all others."""
    tokenizer = chosen_tokenizer(settings.tokenizer, model, job)
    merged = Merged(model, weights)
    if sources := _open_adapters(settings.lora, settings.lora_scale, job):
        from prep.quant.adapters.merging import merge

        merged = merge(model, weights, sources, settings.lora_ignore, bool(tokenizer), settings.check_fit)
    if tokenizer:
        stats = merged.stats | {"tokenizer": f"from {redact(str(settings.tokenizer))}"}
        merged = replace(merged, model=with_files_of(merged.model, tokenizer), stats=stats)
    if settings.chat_template:
        merged = replace(merged, model=with_template(merged.model, settings.chat_template))
    if settings.rename and model.companions.files:
        check_tokenizer(merged.model)
    merged = replace(merged, model=replace(merged.model, adapters=[each.folder for each, _ in sources]))
    served = [each for each in settings.variants if each in MIXES or VARIANTS[each].is_served]
    if (
        served
        and ADAPTER_CONFIG in merged.model.companions.files
        and not matches(settings.lora_ignore, ADAPTER_CONFIG)
    ):
        server = "llama.cpp" if served[0] in MIXES else "vLLM"
        raise SettingsError(
            f"An adapter lies in {model.shown}. transformers applies it, and {server} would serve {served[0]} "
            "without it.\n"
            f"Merge it with lora={model.shown}, or have it copied as it is with lora_ignore={ADAPTER_CONFIG}"
        )
    return merged


def _open_adapters(
    locations: Sequence[str], scales: Sequence[float], job: Job
) -> list[tuple[Checkpoint, float]]:
    """Read the adapters' headers, and give each its factor."""
    if not locations and tuple(scales) != _DEFAULT_SCALES:
        raise SettingsError("lora_scale is set, but no adapter is. Name one with lora=ADAPTER.")
    if len(scales) not in (1, len(locations)):
        raise SettingsError(
            f"lora_scale has {len(scales)} numbers for {len(locations)} adapters. Give one, or one for each."
        )
    return [
        (open_input(_adapter_file(location), job).only, scales[number % len(scales)])
        for number, location in enumerate(locations)
    ]


def _adapter_file(location: str) -> str:
    """Choose the adapter in a trainer's folder, which may also hold the model and the optimizer's state."""
    store = open_store(location)
    names = store.listdir()[0] if "://" in location or os.path.isabs(location) else ()
    return next((store.locate(name) for name in _PEFT_FILES if name in names), location)


def naming_adapters(artifact: PlannedArtifact, merged: Merged) -> PlannedArtifact:
    """Add the adapters to the inputs of an artifact that they shape, and to a variant's figures."""
    if not (merged.stats and (artifact.variant or merged.changes_companions)):
        return artifact
    stats = artifact.stats | (merged.stats if artifact.variant else {})
    return replace(artifact, target=with_adapter_inputs(artifact.target, merged), stats=stats)


def with_adapter_inputs(target: Target, merged: Merged) -> Target:
    return replace(target, inputs=list(dict.fromkeys([*target.inputs, *merged.inputs])))


def choose_layers(
    settings: ConvertSettings, model: Model, weights: Sequence[Weight], families: Collection[bool], job: Job
) -> tuple[dict[bool, dict[str, LayerChoice]], list[Input]]:
    """Choose the layers for served variants (True), for ComfyUI's (False) or both, and list the inputs of `like`."""
    layers, inputs = None, []
    if settings.like and families:
        like = open_input(settings.like, job, one_variant=True)
        layers = {weight.layer for each in like.checkpoints for weight in weights_of(each) if weight.encoding}
        inputs = like.inputs()
    rules = dict.fromkeys(families, Rule(settings.include, settings.exclude, layers))
    if True in families:
        rules[True] = replace(rules[True], served=model.checkpoints[0].read_config())
    held = {True: with_matrices, False: with_stacks}
    return {served: rule.choose(held[served](weights)) for served, rule in rules.items()}, inputs


def _destinations(variant: str, settings: ConvertSettings, model: Model) -> list[Destination]:
    """Name a variant's files. ComfyUI's never get a name that `from_pretrained` would load."""
    plain, as_model = VARIANTS[variant].is_plain or VARIANTS[variant].is_served, settings.as_model(variant)
    if not (as_model or model.is_pipeline):
        return [Destination(model.only, artifact_name(variant, settings, model))]
    ending = f"_{variant}" if not plain else "" if as_model else f".{variant}"
    folder = f"{variant}/" if as_model else ""
    return [
        Destination(each, folder + each.path_of(standard_stem(each) + ending), standard=plain)
        for each in model.checkpoints
    ]


def artifact_name(variant: str, settings: ConvertSettings, model: Model) -> str:
    if settings.as_model(variant):
        return variant
    stem = "pipeline" if model.is_pipeline else _NAME_ENDING.sub("", model.only.stem)
    return f"{settings.name or stem}_{variant}"


def plan_variant(
    name: str,
    settings: ConvertSettings,
    model: Model,
    weights: Sequence[Weight],
    choices: Mapping[str, LayerChoice],
    like: list[Input],
) -> PlannedArtifact:
    kind, own, cast, config = VARIANTS[name], settings.of(name), Cast(), None
    plain, destinations, stats = kind.is_plain, _destinations(name, settings, model), dict[str, Any]()
    matrices = {weight.layer for weight in weights if weight.stack and weight.layer in choices}
    splits = kind.is_served and any(choices[layer].quantise for layer in matrices)
    choices = choices if splits else {layer: each for layer, each in choices.items() if layer not in matrices}
    every, weights = weights, (with_matrices if splits else with_stacks)(weights)
    kind = kind.searching() if own.scale_search else kind
    if kind.is_served:
        own = replace(own, split_experts=splits if splits or any(map(is_fused_experts, weights)) else None)
        config = _served_config(name, model)
        kind = kind.served_in(float_type(config, weights))
        cast, config = (
            plan_cast(model, weights, (), dtype=kind.dtype),
            plain_config(config, CONFIG_DTYPES[kind.dtype]),
        )
        if any(
            w.dtype in WIDE_FLOATS and w.dtype != kind.dtype and w.key not in cast.uncast for w in weights
        ):
            stats["float_type"] = CONFIG_DTYPES[kind.dtype]
    elif plain:
        cast = plan_cast(model, weights, settings.exclude, settings.quantises, kind.dtype)
        stats |= {"rounded": cast.rounded} if cast.rounded else {}
    variant = VariantPlan(kind, destinations, choices, settings.shard_size, cast.uncast, config)
    variant = replace(variant, absent=set(every).difference(weights))
    if kind.takes_group_size and not settings.group_size:
        stats["group_size"] = variant.fitting_group_size(weights)
        own = replace(own, group_size=stats["group_size"])
    variant = replace(variant, variant=kind.with_groups_of(own.group_size or GROUP_SIZE)).without_misfits(
        weights
    )
    if not (kind.takes_group_size and settings.group_size):  # which is the user's to choose
        variant.check_coverage(weights)
    check_global_scales(kind, config or {}, variant.choices)
    # The config is an input only where it shapes the bytes.
    configured = any(weight.encoding for weight in weights) or (plain and cast.by_config)
    configured |= any(each.origin.is_state_dict for each in model.checkpoints)
    inputs = [
        entry for each in model.checkpoints for entry in each.inputs(each.config if configured else None)
    ]
    companions = dict[str, Blob | bytes]()
    if settings.as_model(name):
        companions = {
            f"{name}/{path}": each
            for path, each in plain_companions(model, CONFIG_DTYPES[kind.dtype] if plain else None).items()
        }
        inputs += [blob.input for blob in model.companions.files.values()]
        stats |= left_out(model.companions) | unread_by_vllm(model) | card_of(model, name)
    patterns = [
        each for d in destinations if settings.shard_size or d.standard for each in shard_patterns(d.stem)
    ]
    patterns += [glob.escape(each.stem + SUFFIX) for each in destinations if each.standard]
    target = Target(
        artifact_name(name, settings, model),
        replace(own, exclude=()) if plain and not cast.by_exclude else own,
        list(dict.fromkeys(inputs)) + ([] if plain else like),
        files=[*companions, *(each.stem + SUFFIX for each in destinations if not settings.shard_size)],
        patterns=patterns,
        size=variant.size(weights),
    )
    if config is not None:
        del companions[f"{name}/config.json"]  # it is written once `max_error` has settled the layers
    return PlannedArtifact(target, variant, companions, stats | reading_stats(model.checkpoints))


def _served_config(variant: str, model: Model) -> dict[str, Any]:
    config = {} if model.is_pipeline else model.only.read_config()
    if "model_type" not in config or "config.json" not in model.companions.files:
        raise InputError(
            f"{variant} is a folder for vLLM and transformers, and {model.shown} has no config.json of theirs.\n"
            "Give the model's own folder, or its config and tokenizer with base_model=FOLDER."
        )
    return config


def is_the_input(variant: str, settings: ConvertSettings, model: Model, job: Job) -> bool:
    [first, *_] = _destinations(variant, settings, model)
    name = index_name(first.stem) if settings.shard_size else first.stem + SUFFIX
    if settings.lora or settings.rename or not (output := job.output.stat(name)):
        return False
    paths = output.input.path, next(iter(first.source.files.values())).input.path
    if same := os.path.samefile(*paths) if all(map(os.path.isabs, paths)) else paths[0] == paths[1]:
        log.info("%s is the input itself, so it counts as done.", os.path.basename(name))
    return same


def shared_companions(
    settings: ConvertSettings, source: Model, model: Model, job: Job
) -> list[PlannedArtifact]:
    """Plan the config and the tokenizer as an artifact of their own, since the variants share them."""
    companions = plain_companions(model)
    if model.lies_in(job):
        if any(isinstance(each, bytes) for each in companions.values()):
            if model.is_pipeline:
                raise SettingsError(
                    f"diffusers would load the new weights with the quantization_config of {model.shown}.\n"
                    "Choose another out."
                )
            log.warning(
                "config.json is the source's, so it keeps its quantization_config. Another out gets a clean one."
            )
        return []
    inputs = list(dict.fromkeys(model.companions.files[each].input for each in companions))
    if not settings.lora and model.companions.files != source.companions.files:  # the weights shaped them
        inputs += model.inputs()
    own = ConvertSettings(settings.input, base_model=settings.base_model, tokenizer=settings.tokenizer)
    own = replace(own, rename=settings.rename, chat_template=settings.chat_template)
    target = Target(_COMPANIONS, own, inputs, list(companions))
    return [PlannedArtifact(target, None, companions, left_out(model.companions))] if companions else []
