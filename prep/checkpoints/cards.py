"""The model card, `README.md`: the hub's metadata, how a model folder was made, how to load it, and its evaluation.

A card is its publisher's to edit, and gains the evaluation later. So it is no part of the artifact: it is written from
the manifest after the commit, and replaced only while it is as prep left it.
"""

import json
import logging
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import yaml

from prep.checkpoints.architectures import class_of
from prep.checkpoints.folders import Folder, HubFolder
from prep.checkpoints.model import MODULES, PIPELINE_INDEX, Model
from prep.core.errors import InputError
from prep.core.quantities import show_size
from prep.core.sections import Figures
from prep.core.settings import is_hub_id
from prep.core.untrusted import printable
from prep.core.yaml_files import why_invalid
from prep.engine.locks import folder_lock
from prep.engine.manifest import WORK, Manifest, digest
from prep.engine.output import OutputFolder
from prep.stores.files import Input

log = logging.getLogger(__name__)

CARD = "README.md"
_HEAD_BYTES = 1 << 20
_FRONT_MATTER = re.compile(r"\s*---[ \t]*[\r\n]+(.*?)[\r\n]+---[ \t]*([\r\n]|\Z)", re.DOTALL)
_WORD = re.compile(r"\w[\w .:+-]{0,99}")
"""What is carried from another card. It cannot be a path, or Markdown."""
_LINK = re.compile(r"https?://[^\s@<>]+|\w[\w.-]*")
_LICENCE_KEYS = "license", "license_name", "license_link"
_MADE = "averaged", "merged", "quantised", "relative error", "group size", "float type", "read by"
"""The figures of a summary that say how a model was made, and that name no file."""
_STAMP = re.compile(r"(.*)<!-- prep: weights (\w+), text (\w+) -->\n(.*)", re.DOTALL)


def _metadata_of(folder: Folder) -> dict[str, Any]:
    """Read the front matter of a folder's card. Every value stays text, so Norwegian's `no` does.

    A licence that cannot be read stops the job, since the result would be published without it.
    """
    if CARD not in folder.names or not (blob := folder.blob(CARD)):
        return {}
    head = blob.peek(0, _HEAD_BYTES)
    if not (found := _FRONT_MATTER.match(head.decode(json.detect_encoding(head), "replace"))):
        return {}

    def unreadable(cause: str) -> InputError:
        return InputError(
            f"Cannot read the metadata of {blob.shown}, which gives the licence: {cause}\n"
            "Correct the lines between its two `---`, or remove them to state no licence."
        )

    text = "\n" * found.string.count("\n", 0, found.start(1)) + found[1]  # errors get the file's line numbers
    try:
        body = yaml.load(text, yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise unreadable(f"it is not valid YAML: {why_invalid(text, error)}") from None
    if not isinstance(body, dict):
        if "license" in text:  # other text between two rules is no metadata
            raise unreadable("expected `license: NAME`, with a plain space after the colon.")
        return {}
    for key in "license", "license_name":
        if (value := body.get(key)) and value not in ("null", "~", _texts(value), *_texts(value)):
            raise unreadable(
                f"{key} must be a short name such as apache-2.0, not {printable(str(value)[:80])}."
            )
    return body


def _texts(value: Any, form: re.Pattern[str] = _WORD) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [each for each in items if isinstance(each, str) and form.fullmatch(each) and each != "null"]


def _bases(folder: Folder, metadata: Mapping[str, Any]) -> list[str]:
    """Name a source on the hub: by its id, or for a folder of files by the base models that its card names."""
    if isinstance(folder, HubFolder):
        return ["/".join(folder.shown.split("/")[:2])]
    named = _texts(metadata.get("base_model"), re.compile(".+"))
    return [each for each in named if is_hub_id(each) and not os.path.lexists(each)]


def _folders(model: Model, merged_with: Sequence[Model] = ()) -> list[Folder]:
    return [*(folder for each in (model, *merged_with) for folder in each.sources), *model.adapters]


def card_inputs(model: Model) -> list[Input]:
    """Identify the sources' cards by their licences and base models alone, so that their text may change."""
    found = []
    for folder in (each for each in _folders(model) if not isinstance(each, HubFolder)):
        stated = {k: v for k, v in _metadata_of(folder).items() if k in (*_LICENCE_KEYS, "base_model")}
        if stated and (blob := folder.blob(CARD)):
            found.append(replace(blob.input, bytes=None, mtime_ns=None, version=digest(stated)))
    return found


def card_of(model: Model, path: str, merged_with: Sequence[Model] = ()) -> dict[str, Any]:
    """Collect what the card in the folder `path` says of a model's sources, as stats for the manifest."""
    first, folders = model.checkpoints[0], _folders(model, merged_with)
    config = {} if model.is_pipeline else model.only.read_config()
    relation = (
        "merge" if merged_with else "finetune" if model.adapters or first.origin.has_base_model else None
    )
    cards, files = [_metadata_of(each) for each in folders] or [{}], model.companions.files
    stated = [
        {key: _texts(card.get(key), _LINK if key.endswith("link") else _WORD) for key in _LICENCE_KEYS}
        for card in cards
    ]
    licences = {
        (*each["license"], *each["license_name"]): each for each in reversed(stated) if each["license"]
    }
    metadata = next(iter(licences.values())) if len(licences) == 1 else {}
    metadata["license_link"] = [
        each for each in metadata.get("license_link", ()) if "/" in each or each in files
    ]
    merged = zip(folders if merged_with else folders[:1], cards, strict=False)
    if bases := list(dict.fromkeys(base for each in merged for base in _bases(*each))):
        # A conversion of a folder stands to the base model as that folder does. Unless that is stated, the hub
        # lists a fine-tune's variants as the base model's own.
        usual = "merge" if len(bases) > 1 else "quantized" if "quantization_config" in config else "finetune"
        own = (
            ["quantized"]
            if isinstance(folders[0], HubFolder)
            else _texts(cards[0].get("base_model_relation")) or [usual]
        )
        metadata |= {"base_model": bases, "base_model_relation": [relation] if relation else own}
    is_diffusers = PIPELINE_INDEX in files or "_class_name" in config
    library = "diffusers" if is_diffusers else "sentence-transformers" if MODULES in files else "transformers"
    loader = "DiffusionPipeline" if PIPELINE_INDEX in files else config.get("_class_name") or class_of(config)
    metadata |= {key: _texts(cards[0].get(key)) for key in ("pipeline_tag", "language")}
    front = {key: each[0] if len(each) == 1 else each for key, each in metadata.items() if each}
    card = {
        "path": posixpath.join(path, CARD),
        "metadata": front | {"library_name": library},
        "licences": sorted(each[-1] for each in licences),
        "class": loader if isinstance(loader, str) and loader.isidentifier() else "AutoModel",
        "remote_code": "auto_map" in config,
        "adapters": len(model.adapters),
    }
    return {"card": card} if files else {}


def write_card(
    manifest: Manifest,
    figures: Figures,
    output: OutputFolder,
    evaluation: tuple[Manifest, int] | None = None,
) -> None:
    """Write an artifact's card, if it has one. `evaluation` is that of `evaluate`, and this model's place in it."""
    if not (card := manifest.stats.get("card")):
        return
    weights, text = (
        digest([each.sha256 for each in manifest.files])[:12],
        _text(manifest, figures, evaluation),
    )
    if (old := output.store.read_if_present(card["path"])) is not None:
        stamp = _STAMP.fullmatch(old.decode(errors="replace"))
        is_ours = stamp and stamp[3] == digest(stamp[1] + stamp[4])[:12]
        if stamp and stamp[2] == weights and (not evaluation or stamp[3] == digest(text)[:12]):
            return
        if not is_ours:
            said = "%s/%s has been edited, so prep does not bring it up to date. Remove it to get a new card."
            if evaluation or (stamp and stamp[2] != weights):
                log.warning(said, output.store, card["path"])
            return
    with folder_lock(output.folder), output.writing():
        stamped = f"{text}<!-- prep: weights {weights}, text {digest(text)[:12]} -->\n"
        # Through the work folder, where a rerun clears what a killed job has left.
        output.write(staged := f"{WORK}/{manifest.name}/{CARD}", stamped.encode())
        output.move(staged, card["path"])
        output.store.remove_empty_folders(posixpath.dirname(staged))


def _text(manifest: Manifest, figures: Figures, evaluation: tuple[Manifest, int] | None) -> str:
    card, variant = manifest.stats["card"], manifest.stats.get("variant")
    bases = _texts(card["metadata"].get("base_model"), re.compile(".+"))
    name = bases[0].partition("/")[2] if len(bases) == 1 else "Model"
    is_tuned = card["metadata"].get("base_model_relation") == "finetune"
    title = f"{name}{', fine-tuned' * is_tuned}, {variant or 'merged'}"
    blocks = [
        f"---\n{yaml.safe_dump(card['metadata'], sort_keys=False)}---",
        f"# {title}",
        "## How it was made",
        "\n".join(f"- {line}" for line in _made(manifest, figures, bases)),
        "## How to load it",
        *_loading(manifest, figures),
        *(_evaluated(*evaluation) if evaluation else ()),
        "## Licence",
        _licence(card["licences"]),
    ]
    return "\n\n".join(blocks) + "\n\n"


def _made(manifest: Manifest, figures: Figures, bases: Sequence[str]) -> Iterator[str]:
    settings, stats = manifest.settings, manifest.stats
    yield f"Written by `prep task={manifest.task}`" + (
        f" as `{stats['variant']}`." if "variant" in stats else "."
    )
    if bases:
        yield f"Based on {', '.join(f'[{each}](https://huggingface.co/{each})' for each in bases)}."
    if count := stats["card"]["adapters"]:
        yield f"LoRA adapters merged: {count}."
    if counts := stats.get("calibration"):
        yield f"Calibrated on {counts['samples']:,} samples of up to {settings['calibration_length']:,} tokens."
    yield from (f"{label.capitalize()}: {figures[label]}." for label in _MADE if label in figures)


def _loading(manifest: Manifest, figures: Figures) -> Iterator[str]:
    card, readers = manifest.stats["card"], figures.get("read by", "")
    library, name, quantised = (
        card["metadata"]["library_name"],
        card["class"],
        manifest.stats.get("quantised"),
    )
    if quantised and "not transformers" in readers:
        yield f"Give the safetensors file to {readers.partition(';')[0]}. `from_pretrained` does not read this format."
        return
    yield "In this folder:"
    if readers != "vLLM":
        name = "AutoModel" + "ForCausalLM" * name.endswith("CausalLM") if card["remote_code"] else name
        call = f'{name}.from_pretrained("."{", trust_remote_code=True" * card["remote_code"]})'
        if library == "sentence-transformers":
            library, name, call = "sentence_transformers", "SentenceTransformer", 'SentenceTransformer(".")'
        needs = "  # it needs the package compressed-tensors" if quantised else ""
        yield f"```python\nfrom {library} import {name}\n\nmodel = {call}{needs}\n```"
    if quantised and "not vLLM" not in readers:
        yield "```sh\nvllm serve .\n```"


def _evaluated(made: Manifest, place: int) -> Iterator[str]:
    stats, entry = made.stats, made.stats["inputs"][place]
    cells = {
        "size": show_size(entry["bytes"]),
        "perplexity": f"{entry['perplexity']:.2f}",
        "KL divergence": f"{entry['kl']:.4f}",
        "same top token": f"{entry['same_top_token']:.1%}",
    }
    datasets = [each for each in made.settings["dataset"]["path"] if is_hub_id(each)]
    reference = made.settings["reference"]
    yield "## Evaluation"
    yield "\n".join(f"| {' | '.join(row)} |" for row in (cells, ["---"] * len(cells), cells.values()))
    yield (
        f"Means over {stats['tokens']:,} tokens in {stats['samples']:,} samples of "
        f"{', '.join(datasets) or 'local data'}. The KL divergence is in nats, from "
        f"{reference if is_hub_id(reference) else 'the reference model'}, "
        f"whose perplexity is {stats['reference_perplexity']:.2f}."
    )


def _licence(licences: Sequence[str]) -> str:
    if len(licences) > 1:
        return f"The sources state different licences ({', '.join(licences)}), so the metadata gives none."
    return (
        f"{licences[0]}, as stated in the source's card."
        if licences
        else "The source's card states no licence."
    )
