"""Checkpoints at URLs, on a web server and in MinIO, give the bytes that they give from a folder."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from prep import PrepError
from prep.checkpoints import folders
from tests.safetensors_made import contents, run, tensor, write
from tests.servers import FileServer
from tests.stores.conftest import bucket, s3  # noqa: F401

UP = "model.layers.0.mlp.up_proj"
RECIPE = {
    "sources": {"a": "a/model.safetensors", "b": "b"},
    "groups": {
        "same": {"prefixes": ["model.norm"], "shared": True, "path": "same.safetensors"},
        "own": {"path": "{source}_own.safetensors"},
    },
}
JOBS = {
    "folder": ("convert", {"input": "@/a", "variants": "bf16,fp8,w4a16"}),
    "file": ("convert", {"input": "@/a/model.safetensors", "variants": "int8"}),
    "adapter": ("convert", {"input": "@/a", "variants": "bf16", "lora": "@/lora"}),
    "trainer": ("convert", {"input": "@/last.pt", "variants": "bf16", "base_model": "@/a"}),
    "dcp": ("merge", {"input": "@/dcp/"}),
    "shard": ("shard", {"input": "@/a", "shard_size": "100kB"}),
    "average": ("average", {"input": "@/a,@/b"}),
    "auto": ("split", {"input": "@/a,@/b", "recipe": "auto"}),
    "recipe": ("split", {"input": "@", "recipe": "./recipe.yaml"}),
}


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(folders, "_PAGE", 50_000)
    monkeypatch.setattr(folders, "_PAGES_KEPT", 12)


@pytest.fixture
def root(s3, bucket):  # noqa: F811
    """The URL of a copy of the folder `in`."""
    for name in "a", "b", "lora", "mp_rank_00", "mp_rank_01":
        Path("in", name).mkdir(parents=True)
    for name in "a", "b":
        state = {f"{UP}.weight": torch.randn(256, 256), "model.norm.weight": torch.ones(256)}
        save_file(state, f"in/{name}/model.safetensors")
        Path("in", name, "config.json").write_text('{"model_type": "llama"}')
    for path in "last.pt", "mp_rank_00/weights.pt", "mp_rank_01/weights.pt":
        torch.save({"model": state, "step": 3}, f"in/{path}")
    dcp.save(state, checkpoint_id="in/dcp", no_dist=True)
    pair = {f"{UP}.lora_A.weight": torch.randn(8, 256), f"{UP}.lora_B.weight": torch.randn(256, 8)}
    save_file(pair, "in/lora/adapter_model.safetensors")
    Path("in/lora/adapter_config.json").write_text("{}")
    Path("recipe.yaml").write_text(json.dumps(RECIPE))
    for name, content in contents("in").items():
        s3.put_object(Bucket=bucket, Key=f"in/{name}", Body=content)
    return f"s3://{bucket}/in"


@pytest.mark.peer
@pytest.mark.parametrize("name", JOBS)
def test_every_task_reads_from_s3_what_it_reads_from_a_folder(root, name):
    task, keys = JOBS[name]

    def made(place, out):
        given = {
            key: each.replace("@", place) if isinstance(each, str) else each for key, each in keys.items()
        }
        return run(task, **given, out=out)

    made("./in", "local")
    first = made(root, "remote")
    assert contents("remote") == contents("local") != {}
    assert [each.created for each in made(root, "remote")] == [each.created for each in first]


@pytest.mark.peer
def test_an_artifact_that_prep_wrote_to_s3_is_an_input(root):
    run("shard", input="./in/a", shard_size="100kB", out=f"{root}/shards")
    run("merge", input=f"{root}/shards", out="remote")
    run("merge", input="./in/a", out="local")
    assert contents("remote") == contents("local")


@pytest.mark.peer
def test_in_place_on_s3_no_input_is_overwritten(root, s3, bucket):  # noqa: F811
    [made] = run("convert", input=f"{root}/a", variants="bf16", out=f"{root}/a")
    assert [entry.path for entry in made.files] == ["model_bf16.safetensors"]
    assert run("convert", input=f"{root}/a/model_bf16.safetensors", variants="bf16", out=f"{root}/a") == []
    with pytest.raises(PrepError, match="never overwritten"):
        run("merge", input=f"{root}/b", out=f"{root}/b", force=True)
    stored = s3.get_object(Bucket=bucket, Key="in/b/model.safetensors")["Body"].read()
    assert stored == Path("in/b/model.safetensors").read_bytes()


@pytest.mark.peer
def test_a_changed_object_is_another_request(root, s3, bucket):  # noqa: F811
    run("merge", input=f"{root}/a", out="out")
    s3.upload_file("in/b/model.safetensors", bucket, "in/a/model.safetensors")
    with pytest.raises(PrepError, match=r"model\.safetensors changed"):
        run("merge", input=f"{root}/a", out="out")


@pytest.mark.peer
@pytest.mark.parametrize(
    ("path", "said"),
    [("c", "nothing at s3://"), ("mp_rank_00/weights.pt", "beside ../mp_rank_01/weights.pt")],
)
def test_what_is_missing_or_one_ranks_part_is_named(root, path, said):
    with pytest.raises(PrepError, match=said):
        run("merge", input=f"{root}/{path}", out="out")


def test_a_file_on_a_web_server_is_fetched_once_and_its_signature_is_not_recorded():
    path = write("in/m.safetensors", {f"w{n}": tensor("U8", 9_000, seed=n) for n in range(200)})
    run("merge", input=path, out="local")
    with FileServer("in") as server:
        keys = {"input": f"{server.url}/m.safetensors?signature=made-up", "out": "remote"}
        run("merge", **keys)
        assert server.sent < 1.1 * path.stat().st_size and len(server.requests) < 50
    assert contents("remote") == contents("local")
    assert "made-up" not in Path("remote/m.prep.json").read_text()


@pytest.mark.parametrize(
    ("name", "said"), [("m.safetensors", "cannot send ranges"), ("folder", "name one file")]
)
def test_what_a_web_server_cannot_give_is_refused(name, said):
    write("in/m.safetensors", {"w": tensor("U8", 9)})
    with FileServer("in", ranges=False) as server, pytest.raises(PrepError, match=said):
        run("merge", input=f"{server.url}/{name}", out="out")
