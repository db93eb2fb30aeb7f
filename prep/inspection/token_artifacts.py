"""Opens token artifacts for `inspect at=`. Sizes are checked and hashes are not, which would read everything."""

import contextlib
from pathlib import Path

from prep.core.errors import InputError, SettingsError
from prep.core.names import printable, some
from prep.engine.lineage import owner_of
from prep.engine.manifest import SUFFIX, Manifest
from prep.inspection.artifact import file_state
from prep.inspection.paths import existing_path
from prep.stores.files import Input
from prep.text.dataset import possible_paths
from prep.tokens.artifact import NAME, TokenArtifact
from prep.tokens.stats import left_out_val, mix_stats
from prep.tokens.train_documents import TrainDocuments


def _is_data_file(path: Path) -> bool:
    return path.is_file() and not path.name.endswith(SUFFIX)


def find_manifest(location: str | None) -> Manifest:
    """Read the manifest of a token artifact, given its folder, its manifest or one of its files."""
    if _is_data_file(path := existing_path(location)):
        manifest = owner[0] if (owner := owner_of(path)) else None
    else:
        found = path / f"{NAME}{SUFFIX}" if path.is_dir() else path
        manifest = Manifest.read(found) if found.exists() else None
    if manifest is None or "tokenizer" not in manifest.stats:
        raise InputError(
            f"{printable(str(path))} is not a finished artifact of task=tokenize or task=mix, which at= needs."
        )
    return manifest


def open_train(manifest: Manifest, location: str) -> TrainDocuments:
    """Open an artifact's train. If `location` is a data file, it must hold all of train."""
    path = Path(location)
    train = TrainDocuments(_with_sizes_checked(manifest, "train"))
    # Whether the offset was meant to count in this file or in all of train would be a guess.
    if (
        _is_data_file(path)
        and not train.files.locate(0)[0] == train.files.locate(train.files.tokens - 1)[0] == path
    ):
        first = train.files.start_of(path)
        hint = "" if first is None else f" This shard starts at offset {first:,}."
        raise SettingsError(
            f"at= counts through all of train, so give input={printable(str(manifest.folder))}.{hint}"
        )
    return train


def open_input(entry: Input, mix: Manifest) -> TokenArtifact:
    """Open an input of a mix, if it still has the files that the mix read."""
    replaced = False
    for path in possible_paths(entry.path, mix):
        with contextlib.suppress(OSError):
            if (manifest := Manifest.read(Path(path))).as_input().version == entry.version:
                needs_val = mix.settings["dedup"] or left_out_val(mix_stats(mix))
                return _with_sizes_checked(manifest, "train", *["val"] * needs_val)
            replaced = True
    raise InputError(f"the mix's input {Path(entry.path).parent} {'has changed' if replaced else 'is gone'}")


def _with_sizes_checked(manifest: Manifest, *splits: str) -> TokenArtifact:
    shards = [e for e in manifest.files if e.info and "tokens" in e.info and e.info["split"] in splits]
    if bad := [
        each.path for each in shards if file_state(manifest.folder, each) not in ("intact", "touched")
    ]:
        raise InputError(f"Files in {printable(str(manifest.folder))} are damaged or missing: {some(bad)}.")
    return TokenArtifact(manifest)
