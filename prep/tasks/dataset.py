"""The `dataset` keys, for the tasks that read text."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from prep.core.errors import SettingsError
from prep.core.inputs import Input
from prep.core.plan import Job
from prep.core.settings import key, list_of, location, one_of, text
from prep.text.batch import ReadOptions
from prep.text.files import find_files
from prep.text.source import SourceFile


@dataclass(frozen=True)
class Dataset:
    path: tuple[str, ...] = key((), list_of(location), "A file, a folder, a glob, or a list of them.")
    column: str | None = key(
        None, text, "The column with the text. By default `text`, or the only string column."
    )
    document: Literal["file", "line", "paragraph"] = key(
        "file",
        one_of("file", "line", "paragraph"),
        "One document of plain text: a file, a line or a paragraph.",
    )

    def label(self) -> str:
        names = [part for part in self.path[0].split(os.sep) if "*" not in part] if self.path else []
        return names[-1].partition(".")[0] if names else ""

    def find(self, job: Job, pins: Mapping[str, str]) -> tuple[list[SourceFile], list[Input]]:
        """The files to read, and the inputs that stand for them in the manifest."""
        if not self.path:
            raise SettingsError("Say what to read, as in dataset.path=my/corpus.")
        files = find_files(self.path, exclude=job.out)
        return files, [file.input for file in files]

    def options(self) -> ReadOptions:
        return ReadOptions(self.column, self.document)
