"""How a task's text output is marked, so that it can be read back as a dataset."""

from collections.abc import Iterator
from dataclasses import replace

from prep.core.errors import InputError, InputUnavailable
from prep.core.names import printable
from prep.engine.manifest import FileEntry, Manifest
from prep.stores.files import Input
from prep.text.source import SourceFile

DATASET_FLAG = "dataset"
"""True in the `info` of each file that belongs to the artifact's dataset."""
TEXT_COLUMN_KEY = b"prep.text_column"
"""The parquet schema metadata that names the text column."""
CHAT_COLUMN_KEY = b"prep.chat_column"
"""In its place, where the rows were read as chats."""


def dataset_entries(manifest: Manifest) -> list[FileEntry]:
    return [entry for entry in manifest.files if entry.info and entry.info.get(DATASET_FLAG) is True]


def dataset_files(manifest: Manifest) -> Iterator[SourceFile]:
    """Yield an artifact's text files in the manifest's order, identified by their hashes."""
    for entry in dataset_entries(manifest):
        path = manifest.folder / entry.path
        if entry.checked(manifest.folder) is None:
            error = InputError if path.exists() else InputUnavailable
            raise error(
                printable(f"{path} is damaged or missing. Run task={manifest.task} again to rebuild it.")
            )
        yield SourceFile(replace(Input.of_file(path), version=entry.sha256))
