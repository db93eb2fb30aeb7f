"""DCP folders, read by prep and by dcp.load."""

import math
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata

from prep import PrepError
from prep.checkpoints.folders import Blob
from prep.checkpoints.header import Tensor
from prep.checkpoints.readers.archives import Assembled, Chunk
from prep.checkpoints.readers.dcp import _tile
from tests.checkpoints.readers.test_torch_files import MOMENTS, A, B, merged
from tests.inspection.made import described, faults, patch
from tests.safetensors_made import contents
from tests.trainers import same, save_on_three_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def loaded(folder, prefix):
    listed = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {
        name: torch.empty(item.size, dtype=item.properties.dtype)
        for name, item in listed.items()
        if name.startswith(prefix) and isinstance(item, TensorStorageMetadata)
    }
    dcp.load(state, checkpoint_id=folder)
    return {name.removeprefix(prefix): tensor for name, tensor in state.items()}


@pytest.mark.peer
def test_what_three_ranks_saved_is_what_dcp_loads(tmp_path):
    save_on_three_ranks(tmp_path)
    same(merged("axes"), loaded("axes", "model."))
    same(merged("fsdp"), loaded("fsdp", "app.model."))
    assert described("fsdp")["not_read"] == ["app.optim"]
    assert faults("axes") == faults("fsdp") == []
    with pytest.raises(PrepError, match="one rank's part of a DTensor"):
        merged("model_rank_0.pt")
    Path("axes/__1_0.distcp").unlink()
    with pytest.raises(PrepError, match=r"missing: __1_0\.distcp"):
        merged("axes")


def test_weights_at_the_top_are_found_beside_training_state():
    dcp.save(
        A | {"optimizer": MOMENTS, "train_state": {"step": torch.tensor(1)}, "note": "a"}, checkpoint_id="d"
    )
    for path in "d", "d/.metadata", "d/__0_0.distcp":
        same(merged(path), A)
        assert described(path)["kind"] == "dcp"


def test_two_models_need_state():
    dcp.save({"model": A, "ema": B}, storage_writer=dcp.FileSystemWriter("d", single_file_per_rank=False))
    with pytest.raises(PrepError, match="state=model"):
        merged("d")
    same(merged("d", state="ema"), loaded("d", "ema."))


def edited(change):
    def damage():
        metadata = pickle.loads(Path("d/.metadata").read_bytes())
        change(metadata, metadata.state_dict_metadata["fc.weight"])
        Path("d/.metadata").write_bytes(pickle.dumps(metadata))

    return damage


def each_place(**fields):
    return edited(lambda metadata, _: [vars(each).update(fields) for each in metadata.storage_data.values()])


EXTRA = ChunkStorageMetadata(torch.Size([1, 0]), torch.Size([1, 3]))


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda: os.remove("d/__0_0.distcp"), "missing: __0_0.distcp"),
        (lambda: os.remove("d/.metadata"), "no .metadata"),
        (lambda: os.truncate("d/__0_0.distcp", 100), "cut off"),
        (lambda: os.truncate("d/.metadata", 100), "cut off"),
        (lambda: patch("d/__0_0.distcp", 0, b"xx"), "no torch.save data for fc"),
        (edited(lambda metadata, _: metadata.storage_data.popitem()), "chunk of fc.* is missing"),
        (edited(lambda _, weight: setattr(weight, "size", torch.Size([5, 3]))), "12 of 15 values"),
        (edited(lambda _, weight: weight.chunks.append(EXTRA)), "overlap"),
        (edited(lambda _, weight: setattr(weight.properties, "dtype", torch.int32)), "not the int32"),
        (each_place(relative_path="../d/__0_0.distcp"), "outside the folder"),
    ],
)
def test_damage_is_an_error_and_a_fault(damage, said):
    dcp.save(A, checkpoint_id="d")
    damage()
    with pytest.raises(PrepError, match=said):
        merged("d")
    assert not [name for name in contents("merged") if not name.startswith(".prep")]
    assert len(faults("d" if Path("d/__0_0.distcp").exists() else "d/.metadata")) == 1


def test_compressed_chunks_are_refused():
    dcp.save(A, checkpoint_id="d")
    each_place(transform_descriptors=["stream.zstd/1"])()
    with pytest.raises(PrepError, match="extension"):
        merged("d")


def test_verify_checks_the_values():
    dcp.save({"model": {"w": torch.tensor([1, float("nan")])}}, checkpoint_id="d")
    assert faults("d") == ["__0_0.distcp: model.w holds 1 NaN or infinite values"]


def cut(data, corner, sizes):
    """Divide a box at random, along any axes."""
    axis = data.draw(st.integers(0, len(sizes) - 1))
    if not (at := data.draw(st.integers(0, sizes[axis] - 1))):
        return [(corner, sizes)]

    def with_(values, value):
        return (*values[:axis], value, *values[axis + 1 :])

    far = with_(corner, corner[axis] + at), with_(sizes, sizes[axis] - at)
    return cut(data, *far) + cut(data, corner, with_(sizes, at))


@given(st.data())
def test_any_range_of_any_tiling_is_that_of_the_whole_array(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3)))
    whole, chunks = np.arange(math.prod(shape), dtype=np.int32).reshape(shape), []
    boxes = cut(data, (0,) * len(shape), shape)
    parts = [whole[tuple(slice(a, a + n) for a, n in zip(*box, strict=True))].tobytes() for box in boxes]
    Path("chunks").write_bytes(b"".join(parts))
    for number, (corner, sizes) in enumerate(boxes):
        stored = Tensor("t", "I32", sizes, Blob.of(Path("chunks")), sum(map(len, parts[:number])))
        chunks.append(Chunk(corner, sizes, "chunks", lambda stored=stored: stored))
    start = data.draw(st.integers(0, whole.nbytes))
    length = data.draw(st.integers(0, whole.nbytes - start))
    assert Assembled("t", 4, shape, chunks).read(start, length) == whole.tobytes()[start : start + length]
    (corner, sizes), *others = boxes
    assert _tile(shape, boxes) and not _tile(shape, [((corner[0] + 1, *corner[1:]), sizes), *others])
