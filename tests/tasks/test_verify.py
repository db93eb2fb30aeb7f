import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from prep import PrepError
from prep.tasks import verify
from prep.tokens.formats import FORMATS
from tests.gguf_made import write_gguf, write_split
from tests.inspection.made import ask, described, faults, floats, forget, model, patch, token_artifact
from tests.safetensors_made import run, shards_in, write

NAN = np.float32("nan").tobytes()


def last_shard(made):
    return made.folder / [entry for entry in made.files if "tokens" in entry.info][-1].path


@pytest.mark.parametrize("format", FORMATS)
def test_token_files_are_checked_with_and_without_their_manifest(format):
    shard = last_shard(token_artifact(format=format, shard_tokens=700))
    assert faults("out") == faults(shard) == faults(shard.parent) == []
    patch(shard, -2, (50_257).to_bytes(2, "little"))
    hashed, outside = faults("out")
    assert "sha256" in hashed
    assert outside == f"{shard.name}: it holds 1 id outside the vocabulary of 50,257"
    forget("out")
    assert "outside the vocabulary" in "".join(faults("out"))
    os.truncate(shard, shard.stat().st_size - 2)
    assert len(faults("out")) == (format != "nanogpt")  # bare ids have nothing to disagree with


@pytest.mark.parametrize(
    ("format", "index"), [("megatron", "*.idx"), ("datatrove", "*.index"), ("olmo", "*.gz")]
)
def test_a_damaged_or_lost_index_is_a_fault(format, index):
    token_artifact(format=format)
    forget("out")
    path = max(Path("out").rglob(index), key=os.path.getsize)
    patch(path, 40, b"\x7f\x7f\x7f\x7f")
    assert path.name in "".join(faults("out"))
    path.unlink()
    assert "lacks its index" in "".join(faults("out"))


def test_every_fault_is_listed_and_the_exit_is_not_zero(cli):
    run("shard", input=model(), shard_size="9kB", out="all/shards")
    token_artifact("all/tokens")
    first, second, *_ = shards_in("all/shards")
    status = first.stat()
    patch(first, -4, NAN)
    os.utime(first, ns=(status.st_atime_ns, status.st_mtime_ns))
    second.unlink()
    Path("all/tokens/tokens.prep.json").write_text("{")
    done = cli.run("task=verify", "input=all", "json=true")
    found = "\n".join(each["fault"] for each in json.loads(done.stdout)["faults"])
    assert done.returncode and "Traceback" not in done.stderr
    for words in ("sha256", "1 NaN", "it is missing", f"its shard {second.name} is missing", "is damaged"):
        assert words in found


def test_shards_without_a_manifest_are_checked_against_their_index_and_set():
    run("shard", input=model(), shard_size="9kB", out="out")
    forget("out")
    assert faults("out") == []
    write(shards_in("out")[1], {"other": floats(2)})
    assert len(faults("out")) == 2
    Path("out/model.safetensors.index.json").unlink()
    shards_in("out")[0].unlink()
    assert "of its set is missing" in faults("out")[0]


@pytest.mark.parametrize("save_as", ["f32bin", "npy"])
def test_arrays_are_finite_and_of_their_size(save_as):
    write_gguf("m.gguf", {"a": np.ones((2, 4), "f4"), "b": np.ones(4, "f2")})
    run("gguf_extract", input="m.gguf", patterns="*", save_as=save_as, out="out")
    assert faults(".") == []
    forget("out")
    patch(f"out/a.{save_as}", -4, NAN)
    os.truncate(f"out/b.{save_as}", os.path.getsize(f"out/b.{save_as}") - 4)
    assert ["NaN" in fault for fault in faults("out")] == [True, False]


def test_a_split_gguf_needs_all_its_parts():
    parts = write_split("m", [{"a": np.ones(4, "f4")}, {"b": np.ones(4, "f4")}])
    assert faults(".") == []
    parts[1].unlink()
    assert "Part 2 of 2 is missing" in faults(".")[0]


def saved_samples(**changes):
    from datasets import Dataset

    rows = {"input_ids": [[1, 2, 3], [4, 5]], "loss_mask": [[0, 1, 1], [0, 1]], "seq_len": [3, 2]}
    Dataset.from_dict(rows | changes).save_to_disk("samples")


def payload(row, ids, states=None):
    states = np.ones((len(ids), 2, 4), "f4") if states is None else states
    tensors = {"token_ids": ("I64", [len(ids)], np.int64(ids).tobytes())}
    tensors["hidden_states"] = "F32", states.shape, states.tobytes()
    write(f"samples/hidden_states/hs_{row}.safetensors", tensors)


def test_samples_have_masks_and_lengths_that_fit():
    saved_samples(loss_mask=[[0, 2, 1], [1]], seq_len=[3, 9], input_ids=[[1, 2, 3], [4, -5]])
    assert [fault.split()[2] for fault in faults("samples")] == ["1", "1", "1", "0"]


def test_payloads_are_checked_against_their_rows():
    saved_samples()
    payload(0, [1, 2, 3])
    payload(1, [4, 5])
    assert faults("samples") == []
    assert described("samples")["tokens"] == 5
    assert described("samples/hidden_states")["hidden_size"] == 4
    payload(0, [1, 9, 3])
    payload(1, [4, 5], np.tile(np.float32([[np.inf], [0]]), (2, 1, 4)))
    payload(2, [7])
    expected = ["position 1", "8 NaN or infinite", "slots [1] are all zero", "no such row"]
    assert all(words in fault for words, fault in zip(expected, faults("samples"), strict=True))
    shutil.move("samples/hidden_states", "alone")
    assert "not checked against their rows" in ask(verify, "alone").data["notes"][0]


def test_nothing_to_verify_is_an_error_and_unfinished_work_is_not():
    Path("out/.prep/tokens").mkdir(parents=True)
    Path("out/.prep/tokens/half@1").write_bytes(b"x")
    with pytest.raises(PrepError, match=r"Nothing to verify.*unfinished"):
        faults("out")
    model("out/model.safetensors")
    answer = ask(verify, "out")
    assert not answer.failure and "tokens is unfinished" in answer.shown[0]


def test_a_name_cannot_forge_a_line():
    write("a\nb.safetensors", {"x\nno faults": ("F32", [1], NAN)})
    assert not any("\n" in line for line in ask(verify, ".").shown)


@pytest.mark.parametrize("task", ["inspect", "verify"])
def test_pyarrow_is_not_loaded_for_token_files(task):
    token_artifact()
    command = [sys.executable, "-X", "importtime", "-m", "prep", f"task={task}", "input=out"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " numpy\n" in loaded and " pyarrow\n" not in loaded
