"""GGUF files whose type ids mean another format than in llama.cpp."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import prep
from prep.core.errors import InputError
from prep.engine.manifest import Manifest
from prep.ggml.header import FLOATS, TYPES
from prep.ggml.model import open_model
from prep.tasks import revisions_of
from tests.gguf_made import Raw, read_f32bin, write_gguf, write_split
from tests.inspection.made import faults
from tests.servers import FileServer

PLAIN = np.arange(64, dtype=np.float32).reshape(2, 32)
SMALLER = Raw((256, 16), 42, (struct.pack("<e", 0.5) + bytes(range(32))) * 32)
LARGER = Raw((256, 16), 43, (bytes([120]) + bytes(range(40, 72))) * 128)
NARROW = Raw((32, 16), 42, bytes(10 * 16))
REAL_F8 = Raw((256, 16), 43, bytes(range(64)) * 64)
Q8_0 = Raw((32, 16), 8, bytes(34 * 16))
COMMAND = "task=gguf_extract", "tensors=all", "out=out"


def extract(**keys):
    [made] = prep.run("gguf_extract", **{"input": "m.gguf", "out": "out", "tracking": "none", **keys})
    return made


def files():
    return {path.stem: path.stat().st_mtime_ns for path in Path("out").glob("*.f32bin")}


def wrong_files():
    defects = revisions_of("gguf_extract").defects(Manifest.read(Path("out/f32bin.prep.json")))
    return [name for defect in defects for name in defect.files]


@pytest.mark.parametrize("fork", [SMALLER, LARGER, NARROW], ids=["smaller", "larger", "narrow"])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_the_others_are_extracted_and_every_run_fails_until_it_is_excluded(fork, place):
    tensors = [("a", PLAIN), ("b", PLAIN + 1)]
    tensors.insert(place, ("fork", fork))
    write_gguf("m.gguf", tensors)
    for keys in {"patterns": "fork"}, {"tensors": "all", "dry_run": True}:
        with pytest.raises(InputError, match="fork in"):
            extract(**keys)
    assert not Path("out").exists()
    for _ in range(2):
        with pytest.raises(InputError, match=f"fork in .*type id {fork.type_id}"):
            extract(tensors="all")
    assert files().keys() == {"a", "b"}
    assert read_f32bin("out/b.f32bin").tolist() == (PLAIN + 1).tolist()
    assert len(extract(tensors="all", exclude="fork").files) == 2
    Path("m.gguf").unlink()
    with pytest.raises(InputError, match="fork in"):
        extract(tensors="all")


def test_only_the_rank_that_finishes_fails():
    write_gguf("m.gguf", {"a": PLAIN, "fork": LARGER, "b": PLAIN})
    keys = {"input": "m.gguf", "tensors": "all", "out": "out", "tracking": "none"}
    prep.run("gguf_extract", **keys, layout={"rank": 1, "world_size": 2})
    with pytest.raises(InputError, match="fork in"):
        prep.run("gguf_extract", **keys, layout={"rank": 0, "world_size": 2})
    assert files().keys() == {"a", "b"}


@settings(max_examples=150)
@given(
    st.sampled_from(sorted(TYPES.keys() - FLOATS)),
    st.integers(-2, 2),
    st.sampled_from([1, 8, 32, 64]),
    st.integers(65, 200),
)
def test_any_other_block_size_is_refused_and_the_right_one_never(type_id, extra, alignment, rows):
    kind = TYPES[type_id]
    size = rows * (256 // kind.block_values * kind.block_bytes + extra)
    write_gguf("m.gguf", {"t": Raw((256, rows), type_id, size), "plain": PLAIN}, alignment=alignment)
    assert list(open_model("m.gguf").refused) == (["t"] if extra else [])


def test_a_size_that_padding_hides_is_refused_on_the_evidence_of_another_part():
    [first, _] = write_split("m", [{"small": Raw((128,), 42, 34), "a": PLAIN}, {"large": SMALLER}])
    assert open_model(str(first)).refused.keys() == {"small", "large"}


@pytest.mark.parametrize(
    ("tensors", "refused"),
    [({"a": PLAIN}, []), ({"a": Q8_0, "b": Q8_0}, []), ({"a": PLAIN, "b": Q8_0}, ["b"])],
)
def test_bytes_after_the_last_tensor_pass_where_its_type_is_certain(tensors, refused):
    with write_gguf("m.gguf", tensors).open("ab") as file:
        file.write(b"appended" * 100)
    assert list(open_model("m.gguf").refused) == refused


@pytest.mark.parametrize("tensors", [{"a": PLAIN, "b": Q8_0}, {"a": REAL_F8, "b": PLAIN}])
def test_a_truncated_file_is_not_mistaken_for_a_fork(tensors):
    Path("m.gguf").write_bytes(write_gguf("m.gguf", tensors).read_bytes()[:-300])
    with pytest.raises(InputError, match="is cut off"):
        open_model("m.gguf")


def test_inspect_lists_them_and_verify_checks_the_rest(cli):
    write_gguf("m.gguf", {"larger": LARGER, "nan": PLAIN * np.nan, "smaller": SMALLER})
    found = json.loads(cli("task=inspect", "input=m.gguf", "json=true").stdout)
    assert [each["name"] for each in found["refused"]] == ["larger", "smaller"]
    assert [(t["dtype"], t["bytes"]) for t in found["tensors"]] == [
        ("type 43", 33 * 128),
        ("F32", 256),
        ("type 42", 34 * 32),
    ]
    found = json.loads(cli.run("task=verify", "input=m.gguf", "json=true").stdout)["faults"]
    assert sorted(each["fault"].split()[0] for each in found) == ["larger", "nan", "smaller"]


def test_old_garbage_is_reported_and_removed_and_the_rest_is_kept(cli, first_release):
    write_gguf("m.gguf", {"a": PLAIN, "fork": LARGER})
    first_release(*COMMAND, "input=m.gguf")
    before = files()
    done = cli.run("task=verify", "input=out")
    assert done.returncode and "known fault" in done.stdout and "fork.f32bin" in done.stdout
    said = cli.fails(*COMMAND, "input=m.gguf")
    assert "known fault" in said and "fork in" in said
    assert files() == {"a": before["a"]}
    prep.run("verify", input="out")


def test_old_garbage_is_removed_when_it_was_all_that_was_asked_for(first_release):
    write_gguf("m.gguf", {"fork": LARGER})
    with FileServer(".") as server:
        first_release(*COMMAND, f"input={server.url}/m.gguf")
        with pytest.raises(InputError, match="fork in"):
            extract(input=f"{server.url}/m.gguf", tensors="all")
    assert not files()


def test_old_unfinished_work_is_redone_without_its_garbage(first_release):
    write_gguf("m.gguf", {"a": PLAIN, "b": PLAIN, "fork": LARGER})
    first_release(*COMMAND, "input=m.gguf", "layout.rank=0", "layout.world_size=2")
    assert files().keys() == {"a", "fork"}
    extract(tensors="all", exclude="fork")
    assert files().keys() == {"a", "b"}


def test_a_correct_old_extraction_is_reused(first_release):
    write_gguf("m.gguf", {"f8": REAL_F8, "fork": LARGER, "q": Q8_0})
    first_release(*COMMAND, "input=m.gguf", "exclude=fork")
    before = files()
    assert extract(tensors="all", exclude="fork").revision == 1
    assert files() == before and not wrong_files()


def test_old_garbage_is_found_in_a_moved_project_and_suspected_without_the_model(
    first_release, monkeypatch, tmp_path
):
    (tmp_path / "old").mkdir()
    noisy = LARGER._replace(data=np.random.default_rng(0).bytes(33 * 128))
    write_gguf("old/m.gguf", {"quiet": LARGER, "noisy": noisy})
    first_release(*COMMAND, "input=m.gguf", cwd="old")
    monkeypatch.chdir(shutil.move("old", tmp_path / "new"))
    assert wrong_files() == ["quiet.f32bin", "noisy.f32bin"]
    Path("m.gguf").unlink()
    assert "may be affected by a known fault: a tensor in a fork's format" in faults("out")[0]
