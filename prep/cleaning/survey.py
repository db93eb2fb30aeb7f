"""Reads the notes of all parts: where each row came from, which rows were bad, and which columns there are."""

import base64
import os
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from prep.cleaning.parts import Parts
from prep.cleaning.schema import KeptColumns, kept_columns
from prep.core.arrays import Array
from prep.core.names import printable
from prep.core.secrets import redact
from prep.stores.files import without_query
from prep.text.batch import Fault
from prep.text.corpus import Corpus
from prep.text.report import RowCounts, RowSpan


@dataclass(frozen=True)
class Survey:
    names: list[str]
    """Of the source's files, from the folder that they share, so that moving them changes no byte."""
    stretches: Array
    """For each stretch of consecutive rows of one file: its first row in the source, the file, and its row there."""
    reading: RowCounts
    columns: KeptColumns

    def origins(self, rows: Array) -> Array:
        """Return the file's index and the row in that file, for each of these rows of the source."""
        start, file, first = self.stretches[np.searchsorted(self.stretches[:, 0], rows, "right") - 1].T
        return np.column_stack([file, first + rows - start])

    def place(self, row: int) -> str:
        [[file, file_row]] = self.origins(np.array([row])).tolist()
        return f"{self.names[file]}, row {file_row:,}"


def survey(parts: Parts, corpus: Corpus, skip_bad: bool, warn: bool = True) -> Survey:
    """Raise at a bad row, unless `skip_bad`. An earlier attempt may have skipped it."""
    reading, schemas, stretches = RowCounts(), dict[str, None](), list[tuple[int, int, int]]()
    row, following = 0, (-1, 0)
    for notes in (part.notes() for part in parts):
        schemas |= dict.fromkeys(notes["schemas"])
        for each in notes["spans"]:
            file, rows, first = each["file"], each["rows"], each["first_row"]
            faults = tuple(Fault(**fault) for fault in each["faults"])
            span = RowSpan(file, rows, each["lines"], each["source_bytes"], faults)
            reading.add([span], np.zeros(len(faults)), rows, corpus.files, skip_bad, warn)
            if first is None:
                first = following[1] if file == following[0] else 0
            if (file, first) != following:
                stretches.append((row, file, first))
            row, following = row + rows, (file, first + rows)
    stored = [pa.ipc.read_schema(pa.py_buffer(base64.b64decode(each))) for each in schemas]
    columns = kept_columns(stored, corpus.options.chats)
    return Survey(_names(corpus), np.array(stretches, np.int64).reshape(-1, 3), reading, columns)


def _names(corpus: Corpus) -> list[str]:
    paths = [without_query(redact(file.path)) if file.is_remote else file.path for file in corpus.files]
    folder = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    return [printable(path[folder:]) for path in paths]
