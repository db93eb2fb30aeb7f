"""Reads and writes a folder of samples, in the formats of `Dataset.save_to_disk` and `torch.save`."""

import bisect
import io
import itertools
import json
import math
import pickle
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prep.core.arrays import Array
from prep.core.errors import InputError
from prep.stores.paths import AnyPath

_LIST = {"feature": {"dtype": "int64", "_type": "Value"}, "_type": "Sequence"}
_FEATURES = {"input_ids": _LIST, "loss_mask": _LIST, "seq_len": {"dtype": "int64", "_type": "Value"}}
SCHEMA = pa.schema(
    [("input_ids", pa.list_(pa.int64())), ("loss_mask", pa.list_(pa.int64())), ("seq_len", pa.int64())],
    {"huggingface": json.dumps({"info": {"features": _FEATURES}})},
)
END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_MAPPED_BYTES = 16 << 20


class SampleIds(NamedTuple):
    ids: Array
    mask: Array
    """True where the token is trained on."""


def record_batch(samples: Sequence[SampleIds]) -> pa.Buffer:
    """Serialise samples as one Arrow record batch."""
    lengths = np.array([len(each.ids) for each in samples], np.int64)
    offsets = np.concatenate([[0], lengths.cumsum()])
    ids, mask = np.zeros(offsets[-1], np.int64), np.zeros(offsets[-1], np.int64)
    for each, (first, end) in zip(samples, itertools.pairwise(offsets.tolist()), strict=True):
        ids[first:end], mask[first:end] = each
    lists = [pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values) for values in (ids, mask)]
    return pa.record_batch([*lists, lengths], schema=SCHEMA).serialize()


def dataset_info() -> bytes:
    return json.dumps(
        {"citation": "", "description": "", "features": _FEATURES, "homepage": "", "license": ""}, indent=2
    ).encode()


def state(data_file: str, sha256: str) -> bytes:
    """Return the content of state.json. It sets the torch format, because the trainer expects tensors."""
    formats: dict[str, Any] = {
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": "torch",
        "_output_all_columns": False,
    }
    return json.dumps(
        {"_data_files": [{"filename": data_file}], "_fingerprint": sha256[:16], **formats, "_split": None},
        indent=2,
    ).encode()


def torch_file(counts: Mapping[int, int]) -> bytes:
    """Serialise a dict of numbers for `torch.load(weights_only=True)`, without torch's random id or a time."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in {
            "data.pkl": pickle.dumps(dict(counts), 2),
            "byteorder": b"little",
            "version": b"3\n",
        }.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    return content.getvalue()


class Row(NamedTuple):
    number: int
    ids: Array


class SampleDataset:
    """Random access to the rows of Arrow files. It keeps each batch's offset, and one batch in memory."""

    def __init__(self, paths: Sequence[AnyPath], rows: float = math.inf) -> None:
        """Index the files, or only as far as needed for the first `rows`."""
        self._batches: list[tuple[AnyPath, pa.Schema, int]] = []
        self._starts, lengths = [0], [np.empty(0, np.int32)]
        for path in (path for path in paths if len(self) < rows):
            with _reporting_damage(path):
                for schema, offset, sizes in itertools.takewhile(lambda _: len(self) < rows, _scan(path)):
                    self._batches.append((path, schema, offset))
                    lengths.append(sizes)
                    self._starts.append(self._starts[-1] + len(sizes))
        self.lengths: Array = np.concatenate(lengths)

    def __len__(self) -> int:
        return self._starts[-1]

    def rows(self, numbers: Iterable[int]) -> Iterator[Row]:
        held, column = -1, None
        for number in numbers:
            if (index := bisect.bisect_right(self._starts, number) - 1) != held:
                held, column = index, self.batch(index).column("input_ids")
            assert column is not None
            ids = column[number - self._starts[index]].values
            yield Row(number, np.array([] if ids is None else ids.fill_null(-1).to_numpy(), np.int64))

    def batches(self) -> Iterator[pa.RecordBatch]:
        return map(self.batch, range(len(self._batches)))

    def batch(self, index: int) -> pa.RecordBatch:
        path, schema, offset = self._batches[index]
        with _reporting_damage(path), _opened(path, pa.OSFile) as file:
            file.seek(offset)
            batch = pa.ipc.read_record_batch(pa.ipc.read_message(file), schema)
            batch.column("input_ids").validate(full=True)
        return batch


def _opened(path: AnyPath, open_local: Callable[[str], Any]) -> Any:
    return open_local(str(path)) if isinstance(path, Path) else pa.PythonFile(path.open("rb"), "r")


def _scan(path: AnyPath) -> Iterator[tuple[pa.Schema, int, Array]]:
    """Yield the schema, the offset and the rows' lengths of each record batch, without reading the ids."""
    with _opened(path, pa.memory_map) as source:
        schema, offset = pa.ipc.open_stream(source).schema, source.tell()
    _check_schema(schema, path)
    while True:
        with _opened(path, pa.memory_map) as source:  # anew, since a mapping's pages count as memory in use
            until = source.seek(offset) + _MAPPED_BYTES
            while offset < until:
                if source.read_at(len(END_OF_STREAM), offset) == END_OF_STREAM:
                    return
                source.seek(offset)
                batch = pa.ipc.read_record_batch(pa.ipc.read_message(source), schema)
                sizes = batch.column("input_ids").value_lengths().fill_null(0)
                yield schema, offset, sizes.to_numpy().astype(np.int32)
                offset = source.tell()


def _check_schema(schema: pa.Schema, path: AnyPath) -> None:
    column_type = schema.field("input_ids").type if "input_ids" in schema.names else pa.null()
    if not (
        (pa.types.is_list(column_type) or pa.types.is_large_list(column_type))
        and pa.types.is_integer(column_type.value_type)
    ):
        raise InputError(f"{path} has no column input_ids of token ids. Make the samples with task=samples.")


@contextmanager
def _reporting_damage(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, EOFError) as error:
        raise InputError(f"{path} is damaged or cut off ({error}). Make the samples again.") from None
