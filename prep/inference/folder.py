"""The file names in a folder of samples or hidden states, and the inputs that such a folder stands for."""

import re
from pathlib import Path

from prep.core.errors import InputError, InputUnavailable
from prep.engine.manifest import Manifest, manifests_in
from prep.stores.files import Input
from prep.text.files import saved_files

DATA = "data-00000-of-00001.arrow"
FREQUENCIES, INFO, STATE = "token_freq.pt", "dataset_info.json", "state.json"
REQUESTED_ROWS = "rows.json"
"""A work file that records how many rows an unfinished job was asked for."""
_PAYLOAD = re.compile(r"hs_(0|[1-9][0-9]{0,17})\.safetensors")


def payload_name(row: int) -> str:
    return f"hs_{row}.safetensors"


def row_of(name: str) -> int | None:
    """Return the row number in the name of a hidden-states file, or None for any other name."""
    return int(found[1]) if (found := _PAYLOAD.fullmatch(name)) else None


def samples_manifest(folder: Path) -> Manifest | None:
    return next((each for each in manifests_in(folder) if each.task == "samples"), None)


def arrow_files(folder: Path) -> tuple[list[Path], list[Input]]:
    """Return a samples folder's Arrow files and their inputs. Other files are ignored: the trainer adds some."""
    if not folder.is_dir():
        raise InputUnavailable(
            f"{folder} is not a folder. Set input to one that task=samples or speculators wrote."
        )
    paths = saved_files(str(folder)) if (folder / STATE).exists() else None
    if paths is None:
        raise InputError(f"{folder} is not a saved dataset: it has no {STATE}. Make one with task=samples.")
    manifest = samples_manifest(folder)
    if manifest and (entry := next((e for e in manifest.files if [str(folder / e.path)] == paths), None)):
        if entry.checked(folder) is None:
            raise InputError(
                f"{folder / entry.path} is damaged or missing. Run its task=samples again to repair it."
            )
        return [Path(paths[0])], [Input(str(manifest.path), "artifact", entry.bytes, version=entry.sha256)]
    return list(map(Path, paths)), list(map(Input.of_file, paths))
