"""The rows of one output file, in the form that every trainer's layout is written from and read back into."""

import gzip
import io
import itertools
import json
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from prep.chat.trainers import DATA, FREQUENCIES, INFO, STATE, olmo_dtype
from prep.core.arrays import Array, bounds_of
from prep.engine.manifest import FileEntry, digest
from prep.stores.paths import AnyPath
from prep.text.arrow import as_arrow, string_array
from prep.text.batch import SOURCE_NAME

_BATCH_TOKENS = 1 << 19
"""Each batch becomes a parquet row group or an Arrow batch, so this number shapes the bytes."""
_LIST = {"feature": {"dtype": "int64", "_type": "Value"}, "_type": "Sequence"}
_FEATURES = {"input_ids": _LIST, "loss_mask": _LIST, "seq_len": {"dtype": "int64", "_type": "Value"}}
IGNORED = -100
_READ_ROWS = 64

Columns = dict[str, pa.Array]


class RowBatch(NamedTuple):
    """Consecutive rows."""

    ids: Array
    mask: Array
    """True where the token is in the loss. It is not shifted."""
    lengths: Array
    """The tokens of each sample."""
    row_samples: Array
    """The samples of each row."""
    source_names: Sequence[str] = ()
    """That of each sample, if the sources have names."""

    @classmethod
    def of(cls, samples: Sequence[Array], row_samples: Sequence[int] | None = None) -> "RowBatch":
        """Join the stored tokens of samples. By default each is a row."""
        lengths = np.array(list(map(len, samples)), np.int64)
        return cls(*unpack(np.concatenate(samples)), lengths, np.array(row_samples or [1] * len(samples)))

    def sample_offsets(self) -> Array:
        return bounds_of(self.lengths)

    def row_offsets(self) -> Array:
        return np.asarray(self.sample_offsets()[bounds_of(self.row_samples)])


def unpack(tokens: Array) -> tuple[Array, Array]:
    """Split stored tokens into their ids and their mask."""
    signed = tokens.view("<i4")
    return signed & 0x7FFFFFFF, signed < 0


@dataclass(frozen=True)
class ChatShard:
    tokens: Array
    lengths: Array
    rows: Sequence[Sequence[int]]
    """The numbers of each row's samples."""
    packed: bool
    vocab_size: int
    source_names: Sequence[str] = ()

    def batches(self) -> Iterator[RowBatch]:
        offsets, first, size = bounds_of(self.lengths).tolist(), 0, 0
        for end, row in enumerate(self.rows, 1):
            size += sum(offsets[each + 1] - offsets[each] for each in row)
            if size >= _BATCH_TOKENS or end == len(self.rows):
                rows = self.rows[first:end]
                samples = [self.tokens[offsets[each] : offsets[each + 1]] for row in rows for each in row]
                names = [self.source_names[each] for row in rows for each in row if self.source_names]
                yield RowBatch.of(samples, list(map(len, rows)))._replace(source_names=names)
                first, size = end, 0


def trl_content(shard: ChatShard) -> Iterator[bytes]:
    def columns(data: RowBatch) -> Columns:
        lengths = _lists(bounds_of(data.row_samples), data.lengths.astype(np.int32))
        found = _ids_and_labels(data) | ({"seq_lengths": lengths} if shard.packed else {})
        if data.source_names:  # TRL drops the columns that it does not know, which not every trainer does
            names = string_array(data.source_names).cast(pa.string())
            found[SOURCE_NAME] = pa.ListArray.from_arrays(lengths.offsets, names) if shard.packed else names
        return found

    return _stream(map(columns, shard.batches()), _parquet_writer)


def read_trl(path: AnyPath, vocab_size: int) -> Iterator[RowBatch]:
    return map(_labelled_rows, _parquet_batches(path))


def axolotl_content(shard: ChatShard) -> Iterator[bytes]:
    def columns(data: RowBatch) -> Columns:
        ones = _lists(data.row_offsets(), np.ones(len(data.ids), np.int8))
        return _ids_and_labels(data) | {"attention_mask": ones}

    return _stream(map(columns, shard.batches()), pa.ipc.new_stream)


def axolotl_files(shards: Sequence[FileEntry]) -> list[bytes]:
    names, fingerprint = [Path(each.path).name for each in shards], digest([each.sha256 for each in shards])
    return [b"{}\n", _state(names, fingerprint, None)]  # datasets takes the features from the Arrow schema


def read_axolotl(path: AnyPath, vocab_size: int) -> Iterator[RowBatch]:
    with path.open("rb") as file:
        for batch in pa.ipc.open_stream(file):
            if not (_per_token(batch, "attention_mask") == 1).all():
                raise ValueError("attention_mask hides a token")
            yield _labelled_rows(batch)


def megatron_content(shard: ChatShard) -> Iterator[bytes]:
    def columns(data: RowBatch) -> Columns:
        rows = data.row_offsets()
        starts = data.sample_offsets()[:-1] - np.repeat(rows[:-1], data.row_samples)
        # No sample's first token is trained on, so the shift carries nothing into the sample before it.
        return {
            "input_ids": _lists(rows, data.ids),
            "loss_mask": _lists(rows, np.roll(data.mask, -1).view(np.int8)),
            "seq_start_id": _lists(bounds_of(data.row_samples), starts.astype(np.int32)),
        }

    return _stream(map(columns, shard.batches()), _parquet_writer)


def read_megatron(path: AnyPath, vocab_size: int) -> Iterator[RowBatch]:
    for batch in _parquet_batches(path):
        (row_lengths, ids), mask = _column(batch, "input_ids"), _per_token(batch, "loss_mask")
        row_samples, starts = _column(batch, "seq_start_id")
        if not row_samples.all() or starts[bounds_of(row_samples)[:-1]].any():
            raise ValueError("seq_start_id does not begin with 0")
        if not np.isin(mask, (0, 1)).all():
            raise ValueError("loss_mask has values other than 0 and 1")
        starts = starts + np.repeat(bounds_of(row_lengths)[:-1], row_samples)
        yield RowBatch(ids, np.roll(mask == 1, 1), np.diff(starts, append=len(ids)), row_samples)


def olmo_ids(shard: ChatShard) -> Iterator[bytes]:
    return (data.ids.astype(olmo_dtype(shard.vocab_size)).tobytes() for data in shard.batches())


def olmo_mask(shard: ChatShard) -> Iterator[bytes]:
    return (data.mask.tobytes() for data in shard.batches())


def olmo_boundaries(shard: ChatShard) -> Iterator[bytes]:
    spans = itertools.pairwise(bounds_of(shard.lengths).tolist())
    yield zlib.compress("".join(f"{start},{end}\n" for start, end in spans).encode(), 1, wbits=31)


def read_olmo(path: AnyPath, vocab_size: int) -> Iterator[RowBatch]:
    data, dtype = path.read_bytes(), np.dtype(olmo_dtype(vocab_size))
    ids = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    mask = np.frombuffer(path.with_name(path.name.replace("token_ids", "labels_mask")).read_bytes(), np.uint8)
    with path.with_suffix(".csv.gz").open("rb") as compressed, gzip.open(compressed, "rt") as file:
        starts, ends = np.loadtxt(file, np.int64, delimiter=",", ndmin=2).T
    if len(mask) != len(ids) or (mask > 1).any():
        raise ValueError("its mask is not one 0 or 1 for each token")
    if not np.array_equal([*starts, len(ids)], [0, *ends]):
        raise ValueError("its boundaries do not cover its tokens")
    yield RowBatch(ids, mask == 1, ends - starts, np.ones(len(ends), np.int64))


def draft_content(batches: Iterable[RowBatch]) -> Iterator[bytes]:
    """Yield the Arrow file of a draft model's samples."""

    def columns(data: RowBatch) -> Columns:
        rows = data.row_offsets()
        return {
            "input_ids": _lists(rows, data.ids.astype(np.int64)),
            "loss_mask": _lists(rows, data.mask.astype(np.int64)),
            "seq_len": as_arrow(data.lengths.astype(np.int64)),
        }

    metadata = {"huggingface": json.dumps({"info": {"features": _FEATURES}})}
    return _stream(map(columns, batches), pa.ipc.new_stream, metadata)


def draft_files(sha256: str, trained_ids: Mapping[int, int]) -> dict[str, bytes]:
    """Return the files that stand beside the Arrow file with this hash. The trainer expects the torch format."""
    info = {"citation": "", "description": "", "features": _FEATURES, "homepage": "", "license": ""}
    return {
        FREQUENCIES: _torch_file(trained_ids),
        INFO: json.dumps(info, indent=2).encode(),
        STATE: _state([DATA], sha256, "torch"),
    }


def _torch_file(counts: Mapping[int, int]) -> bytes:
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


def _state(names: Sequence[str], fingerprint: str, format_type: str | None) -> bytes:
    """Return the state.json that makes a folder of Arrow files a dataset for `load_from_disk`."""
    state: dict[str, Any] = {
        "_data_files": [{"filename": name} for name in names],
        "_fingerprint": fingerprint[:16],
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": format_type,
        "_output_all_columns": False,
        "_split": None,
    }
    return json.dumps(state, indent=2).encode()


def _lists(offsets: Array, values: Array) -> pa.Array:
    return pa.ListArray.from_arrays(as_arrow(offsets.astype(np.int32)), as_arrow(values))


def _ids_and_labels(data: RowBatch) -> Columns:
    rows, labels = data.row_offsets(), np.where(data.mask, data.ids, np.int32(IGNORED))
    return {"input_ids": _lists(rows, data.ids), "labels": _lists(rows, labels)}


def _labelled_rows(batch: pa.RecordBatch) -> RowBatch:
    (row_lengths, ids), labels = _column(batch, "input_ids"), _per_token(batch, "labels")
    if ((labels != IGNORED) & (labels != ids)).any():
        raise ValueError(f"a label is neither its token's id nor {IGNORED}")
    if "seq_lengths" not in batch.schema.names:
        return RowBatch(ids, labels != IGNORED, row_lengths, np.ones(len(batch), np.int64))
    row_samples, lengths = _column(batch, "seq_lengths")
    data = RowBatch(ids, labels != IGNORED, lengths, row_samples)
    if not np.array_equal(np.diff(data.row_offsets()), row_lengths):
        raise ValueError("seq_lengths does not add up to its row's length")
    return data


def _column(batch: pa.RecordBatch, name: str) -> tuple[Array, Array]:
    """Return the lengths of a column's lists, and their values."""
    lists = batch.column(name)
    lists.validate(full=True)
    return lists.value_lengths().to_numpy(), lists.flatten().to_numpy()


def _per_token(batch: pa.RecordBatch, name: str) -> Array:
    lengths, values = _column(batch, name)
    if not np.array_equal(lengths, batch.column("input_ids").value_lengths().to_numpy()):
        raise ValueError(f"{name} and input_ids differ in length")
    return values


def _parquet_batches(path: AnyPath) -> Iterator[pa.RecordBatch]:
    with path.open("rb") as file:
        yield from pq.ParquetFile(file).iter_batches(_READ_ROWS, use_threads=False)


def _parquet_writer(sink: io.BytesIO, schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(sink, schema, compression="snappy", use_dictionary=False, write_statistics=False)


def _stream(
    columns: Iterable[Mapping[str, pa.Array]],
    open_writer: Callable[..., Any],
    metadata: dict[str, str] | None = None,
) -> Iterator[bytes]:
    """Yield the bytes of a file as its writer produces them."""
    batches = (
        pa.RecordBatch.from_arrays(list(each.values()), list(each), metadata=metadata) for each in columns
    )
    first, sink = next(batches), io.BytesIO()
    with open_writer(sink, first.schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)
            yield sink.getvalue()
            sink.seek(0)
            sink.truncate()
    yield sink.getvalue()


@dataclass(frozen=True)
class FileLayout:
    contents: Sequence[Callable[[ChatShard], Iterator[bytes]]]
    """The content of each of `Trainer.shard_files`."""
    read: Callable[[AnyPath, int], Iterator[RowBatch]]
    """Reads a shard back, from the path of its first file and the size of the vocabulary."""
    folder_contents: Callable[[Sequence[FileEntry]], list[bytes]] = lambda shards: []
    """The content of each of `Trainer.folder_files`."""


FORMATS = {
    "trl": FileLayout([trl_content], read_trl),
    "axolotl": FileLayout([axolotl_content], read_axolotl, axolotl_files),
    "olmo": FileLayout([olmo_ids, olmo_mask, olmo_boundaries], read_olmo),
    "megatron": FileLayout([megatron_content], read_megatron),
}
