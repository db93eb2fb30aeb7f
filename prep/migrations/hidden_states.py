"""Finds the hidden states of earlier releases that are, or may be, wrong."""

from collections.abc import Sequence
from pathlib import Path

from prep.chat.trainers import STATE
from prep.core.errors import InputUnavailable
from prep.engine.lineage import Correction, all_files, may_be
from prep.engine.manifest import Manifest
from prep.inference.folder import arrow_files, samples_manifest
from prep.inference.model import WEIGHTS, missing_packages, read_config
from prep.stores.hub import HubModel
from prep.stores.mirror import ModelFiles, find_model

_KEPT = "; a rerun keeps the files if a few rows agree when computed again, or with trust_files=true"


def _places(manifest: Manifest, key: str) -> list[Path]:
    """List where a key's folder may be: at its old path, or moved with the project."""
    return [Path(name := manifest.settings[key]), Path(manifest.moved(name))]


def _model(manifest: Manifest) -> ModelFiles:
    """Return the model behind an artifact. Raise if it is not on this machine, or has changed."""
    name, sizes = manifest.settings["model"], [each.bytes for each in manifest.inputs if each.role == "model"]
    if commit := next((each.version for each in manifest.inputs if each.role == "hub"), None):
        return ModelFiles(name, commit, [], HubModel(name, commit).folder)
    for folder in filter(Path.is_dir, _places(manifest, "model")):
        model = find_model(str(folder), "config.json", WEIGHTS, {})
        if [each.bytes for each in model.inputs] == sizes:
            return model
    raise InputUnavailable(f"{name} is gone or has changed.")


def _is_served(manifest: Manifest) -> bool:
    return bool(manifest.settings["backend"]["name"] == "vllm")


def _misloaded(manifest: Manifest) -> Sequence[str] | None:
    from prep.inference.model import undeclared_quantisation, weight_files

    if undeclared_quantisation((model := _model(manifest)).folder):
        return all_files(manifest, True)
    if _is_served(manifest):
        return []
    if (
        manifest.settings["trust_remote_code"]
        or missing_packages("torch", "transformers")
        or not weight_files(model.folder)
    ):
        return None
    from prep.inference.decoder import is_misloaded

    return all_files(manifest, is_misloaded(model.folder))


def _partial_last_slot(manifest: Manifest) -> Sequence[str]:
    kinds = "xlm", "inkling2_text", "inkling2_loop_text"
    return all_files(
        manifest, not _is_served(manifest) and read_config(_model(manifest).config).get("model_type") in kinds
    )


def _unfit_inputs(manifest: Manifest) -> Sequence[str]:
    """Clear an artifact whose inputs pass today's checks. Their errors count as "may be affected"."""
    from prep.inference.inputs import SampleDataset, check_samples
    from prep.inference.model import check_no_adapter

    places = [*_places(manifest, "input"), manifest.folder.parent]
    folder = next((each for each in places if (each / STATE).exists()), places[0])
    check_no_adapter(model := _model(manifest))
    check_samples(
        SampleDataset(arrow_files(folder)[0]), manifest.stats["rows"], samples_manifest(folder), model
    )
    return []


CORRECTIONS = (
    Correction(
        2,
        "its model was loaded without its quantisation, or without other tensors of its decoder",
        _misloaded,
    ),
    Correction(2, "its last slot is only a part of the residual stream", _partial_last_slot),
    Correction(
        5, f"nothing checked the layers of its vLLM server{_KEPT}", lambda old: may_be(_is_served(old))
    ),
    Correction(
        5, f"nothing checked for another tokenizer, images or an unmerged adapter{_KEPT}", _unfit_inputs
    ),
)
