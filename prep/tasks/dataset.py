"""The `dataset` keys, for the tasks that read text."""

import os
from dataclasses import dataclass
from typing import Literal

from prep.core.errors import SettingsError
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

    def files(self, job: Job) -> list[SourceFile]:
        if not self.path:
            raise SettingsError("Say what to read, as in dataset.path=my/corpus.")
        return find_files(self.path, exclude=job.out)

    def options(self) -> ReadOptions:
        return ReadOptions(self.column, self.document)
