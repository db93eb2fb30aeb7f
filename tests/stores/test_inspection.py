"""inspect, verify and diff give the same answers at a URL as in a folder, and read no more than they need."""

import json
import os
import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest

from prep import PrepError
from prep.cli.run import run_job
from prep.stores.files import RemoteFile
from prep.stores.store import open_store
from prep.tasks import diff, inspect, verify
from tests.faults.jobs import line_of, make_inputs, request
from tests.gguf_made import write_gguf, write_split
from tests.inspection.made import ask, described, faults, floats, forget, model, patch, token_artifact
from tests.safetensors_made import run, write
from tests.servers import FileServer

JOBS = [
    *(f"tokenize format={name}" for name in ("nanogpt", "llmc", "npy", "megatron", "datatrove", "olmo")),
    *(f"sft trainer={name} pack=false" for name in ("trl", "axolotl", "olmo")),
    *("clean", "samples", "shard", "gguf_extract"),
]


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.peer)])
def url(request):
    name = request.getfixturevalue("bucket") if request.param == "s3" else uuid.uuid4().hex
    return f"{request.param}://{name}/tree"


@pytest.fixture
def downloaded(monkeypatch):
    """The sizes of the ranges that are read from remote files."""
    sizes, blocks = [], RemoteFile.blocks

    def counted(file, start, end):
        sizes.append(min(end, file.size) - start)
        return blocks(file, start, end)

    monkeypatch.setattr(RemoteFile, "blocks", counted)
    return sizes


def upload(url):
    store, paths = open_store(url), [path for path in Path("tree").rglob("*") if path.is_file()]
    for name in store.files():
        store.delete(name)
    for path in paths:
        store.upload(path.relative_to("tree").as_posix(), path)


def answers(root, name):
    """Return what inspect and verify say, less what depends on the place and the time."""
    found = []
    for task in inspect, verify:
        try:
            found.append(ask(task, f"{root}/{name}".removesuffix("/.")).data | {"seconds": 0})
        except PrepError as error:
            found.append(str(error))
    return (
        json.dumps(found, indent=1)
        .replace(root, "tree")
        .replace("LOCAL_COPY_OF_OUT", "tree/states")
        .splitlines()
    )


def check_same_answers(url):
    # An upload is a copy, so the local files get new times too.
    for path in (paths := sorted(Path("tree").rglob("*"))):
        os.utime(path, (1, 1))
    upload(url)
    last_of_kind = {(path.parent, path.suffix): path for path in paths}.values()
    names = [".", *(path.relative_to("tree").as_posix() for path in last_of_kind)]
    for name in names:
        assert answers(url, name) == answers(os.path.abspath("tree"), name)


@pytest.mark.parametrize("case", JOBS)
def test_an_artifact_gives_the_same_answers_whole_damaged_and_without_its_manifest(url, case):
    job, _, keys = case.partition(" ")
    make_inputs(job, "in", 0)
    words = dict(word.split("=", 1) for word in f"{line_of(job, 'in', 'tree/a')} {keys}".split())
    run_job(request(" ".join(map("=".join, words.items()))))
    shutil.copytree("tree/a", "tree/bare")
    forget("tree/bare")
    upload(url)
    assert faults(f"{url}/a") == []
    shutil.copytree("tree/a", "tree/damaged")
    data = (path for path in Path("tree/damaged").rglob("*") if path.is_file() and ".prep" not in path.name)
    *others, largest = sorted(data, key=os.path.getsize)
    patch(largest, largest.stat().st_size // 2, b"\xff" * 8)
    for path in others[:1]:
        path.unlink()
        if not any(path.parent.iterdir()):  # an object store has no empty folders
            path.parent.rmdir()
    check_same_answers(url)
    assert f"{largest.name}: its sha256 is not the one in its manifest" in faults(f"{url}/damaged")


def test_models_and_hidden_states_give_the_same_answers(url):
    torch = pytest.importorskip("torch")
    from torch.distributed import checkpoint

    make_inputs("hidden_states", "in", 0)
    run_job(request(line_of("hidden_states", "in", "tree/states")))
    for name in "gguf", "torch":
        Path("tree", name).mkdir()
    write_split("tree/gguf/m", [{"a": np.ones(4, "f4")}, {"b": np.float32([1, np.nan])}])
    torch.save({"model": {"w": torch.tensor([[1, torch.nan]])}, "step": 3}, "tree/torch/ckpt.pt")
    with pytest.warns(UserWarning):
        checkpoint.save({"model": {"w": torch.ones(3, 3)}}, checkpoint_id="tree/dcp")
    check_same_answers(url)
    assert len(faults(url)) == 2


def test_an_artifact_that_was_written_there_is_intact_and_traced_to_its_source(url):
    local = token_artifact()
    run_job(request(f"task=tokenize dataset.path=rows.jsonl val_tokens=50 val_every=5 out={url}/a"))
    found = described(f"{url}/a")
    assert {file["state"] for file in found["files"]} == {"intact"}
    assert found["rebuild"].endswith(f" out={url}/a")
    there, here = (described(place, at=100) for place in (f"{url}/a", local.folder))
    assert there["verified"] and (there["row"], there["text"]) == (here["row"], here["text"])
    open_store(url).write("b/.prep/tokens/half@1", bytes(7))
    assert [(row["state"], row["bytes"]) for row in described(url)["artifacts"]] == [
        ("finished", local.bytes),
        ("unfinished", 7),
    ]


def test_inspect_reads_headers_and_verify_reads_each_byte_once(url, downloaded):
    run("shard", input=write("m.safetensors", {"a": floats(4, 1 << 20)}), out="tree/shards")
    write_gguf("tree/m.gguf", {"a": np.ones((4, 1 << 20), "f4")})
    np.save("tree/a.npy", np.ones(1 << 22, "f4"))
    np.ones(1 << 23, np.uint16).tofile("tree/train.bin")
    upload(url)
    [shard] = Path("tree/shards").glob("*.safetensors")
    for name in "shards", f"shards/{shard.name}", "m.gguf", "a.npy", "train.bin":
        downloaded.clear()
        assert described(f"{url}/{name}")["bytes"] >= 16 << 20 and sum(downloaded) < 2 << 20
    downloaded.clear()
    assert faults(url) == [] and 64 << 20 < sum(downloaded) < 66 << 20


def test_diff_compares_checkpoints_and_gguf_folders_at_urls(url):
    model("tree/a/model.safetensors")
    model("tree/b/model.safetensors", seed=1)
    Path("tree/gguf").mkdir()
    write_split("tree/gguf/m", [{"a": np.ones(4, "f4")}, {"b": np.ones(4, "f4")}])
    upload(url)
    assert ask(diff, [f"{url}/a", f"{url}/b/model.safetensors"]).data["counts"] == {"values": 1, "equal": 3}
    assert ask(diff, [f"{url}/gguf", "tree/gguf"]).data["counts"] == {"equal": 2}


def test_a_url_that_names_nothing_is_an_error(url):
    with pytest.raises(PrepError, match=f"no file or folder at {url}/absent"):
        described(f"{url}/absent")


def test_a_web_server_serves_files_and_an_artifact_by_its_manifest_and_no_login_is_shown():
    token_artifact("tree/a", format="megatron")
    model("tree/model.safetensors")
    with FileServer("tree") as server:
        url = server.url.replace("://", "://me:hunter2@")
        manifest = f"{url}/a/tokens.prep.json"
        found = [described(manifest), described(f"{url}/model.safetensors?token=hunter2")]
        assert (found[0]["state"], found[1]["values"]) == ("finished", 3 * 8 * 256 + 4)
        assert faults(manifest) == []
        patch("tree/a/train_text_document.bin", 0, b"\0\0")
        Path("tree/a/val_text_document.idx").unlink()
        found.append(ask(verify, manifest).data)
        found.append(ask(diff, [f"{url}/model.safetensors", "tree/model.safetensors"]).data)
        assert len(found[2]["faults"]) == 3 and found[3]["agree"] and "hunter2" not in json.dumps(found)
        with pytest.raises(PrepError, match="HTTP has no listings"):
            described(f"{url}/absent")
