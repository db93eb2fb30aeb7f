"""Tokenizers, models, samples and shards are read at a URL as in a folder, and a URL's secrets stay out."""

import json
import shutil
import uuid
from pathlib import Path

import pytest

from prep import PrepError
from prep.cli.run import run_job
from prep.core.secrets import redact
from prep.engine.lineage import manifest_paths
from prep.engine.manifest import Manifest, manifests_in
from prep.stores.mirror import mirror
from prep.stores.store import open_store
from prep.tokenizers.lookup import find_tokenizer
from tests.faults.jobs import line_of, make_inputs, request
from tests.servers import FileServer


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.peer)])
def url(request):
    name = request.getfixturevalue("bucket") if request.param == "s3" else uuid.uuid4().hex
    return f"{request.param}://{name}/in"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    def use(name):
        monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / name))

    use("first_cache")
    return use


def upload(url):
    for name in open_store("in").files():
        open_store(url).upload(name, Path("in", name))


def made(line):
    run_job(request(line))
    [manifest] = manifests_in(line.partition(" out=")[2].split()[0])
    return manifest


def contents(manifest):
    if manifest.task == "hidden_states":  # whose headers name the model
        return [manifest.store.read(entry.path)[-256:] for entry in manifest.files]
    return [entry.sha256 for entry in manifest.files]


@pytest.mark.parametrize(
    ("task", "changed"),
    [
        ("tokenize", "tokenizer/tokenizer_config.json"),
        ("sft", "tokenizer/tokenizer_config.json"),
        ("samples", "tokenizer/tokenizer_config.json"),
        ("hidden_states", "model/config.json"),
    ],
)
def test_inputs_at_a_url_give_the_same_files_and_are_up_to_date_with_another_cache(url, cache, task, changed):
    make_inputs(task, "in", 0)
    upload(url)
    first = made(line := line_of(task, url, f"{url}-out"))
    assert contents(first) == contents(made(line_of(task, "in", "local")))
    assert all(each.path.startswith(url) and each.version for each in first.inputs)
    assert b"first_cache" not in first.store.read(first.path.name)

    cache("second_cache")
    assert made(line).created == first.created
    assert not list(Path("second_cache").rglob("*.safetensors"))

    config = json.loads(Path("in", changed).read_text()) | {"eos_token": "the"}
    open_store(url).write(changed, json.dumps(config).encode())
    with pytest.raises(PrepError, match="force=true"):
        made(line)


def test_hidden_states_take_the_model_of_their_samples_and_land_beside_them(url):
    make_inputs("hidden_states", "in", 0)
    shutil.copytree("in/tokenizer", "in/model", dirs_exist_ok=True)
    upload(url)
    made(f"task=samples dataset.path=in/chats.jsonl model={url}/model max_samples=2 out={url}/new")
    run_job(request(f"task=hidden_states input={url}/new layers=[1] device=cpu"))
    [states] = manifests_in(f"{url}/new/hidden_states")
    assert (states.stats["rows"], states.stats["model"]) == (2, f"{url}/model")


def test_a_mirror_fetches_each_version_once_and_repairs_a_cut_copy(url):
    (store := open_store(url)).write("a", b"old")
    old = mirror(store.files()) / "a"
    inode = old.stat().st_ino
    assert (mirror(store.files()) / "a").stat().st_ino == inode
    old.write_bytes(b"o")
    assert (mirror(store.files()) / "a").read_bytes() == b"old"
    store.write("a", b"new")
    assert (mirror(store.files()) / "a").read_bytes() == b"new"


@pytest.mark.parametrize("name", ["tokenizer", "tokenizer/", "tokenizer/tokenizer.json?sig=HUSH"])
def test_a_tokenizer_is_read_from_a_web_server_without_recording_its_secrets(name):
    make_inputs("tokenize", "in", 0)
    with FileServer("in") as server:
        place = f"{server.url.replace('//', '//me:HUSH@')}/{name}"
        assert find_tokenizer(place).input.version == find_tokenizer("in/tokenizer").input.version
        keys = "dataset.path=in/texts val_every=5 format=datatrove"
        run_job(request(f"task=tokenize {keys} tokenizer.name='{place}'"))
    for path in Path().rglob("*"):
        assert "hush" not in path.name.lower() and not (path.is_file() and b"HUSH" in path.read_bytes())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("task=hidden_states input={}", "is not a folder"),
        ("task=samples dataset.path=in/chats.jsonl model={}", "lists no folders"),
        ("task=tokenize dataset.path=in/chats.jsonl tokenizer.name={}", "There is no tokenizer"),
    ],
)
def test_a_url_that_cannot_serve_is_named_without_its_password(keys, message):
    make_inputs("samples", "in", 0)
    with FileServer("in") as server, pytest.raises(PrepError, match=message) as raised:
        made(keys.format(server.url.replace("//", "//me:HUSH@") + "/none") + " out=out")
    assert "HUSH" not in str(raised.value)


def test_a_manifest_at_a_signed_url_is_found_and_named_without_the_query():
    make_inputs("shard", "in", 0)
    local = made(line_of("shard", "in", "out"))
    Path("out/bad.prep.json").write_text("{")
    with FileServer("out") as server:
        signed = f"{server.url}/{local.path.name}?sig=HUSH"
        assert list(manifest_paths(signed)) == [signed]
        assert Manifest.read(signed).name == local.name
        with pytest.raises(PrepError) as raised:
            Manifest.read(f"{server.url}/bad.prep.json?sig=HUSH")
    assert "HUSH" not in str(raised.value)


def test_the_shards_of_an_index_on_a_web_server_are_merged():
    make_inputs("merge", "in", 0)
    with FileServer("in/shards") as server:
        line = f"task=merge input={server.url}/base.safetensors.index.json name=whole out=served"
        assert contents(made(line)) == contents(made(line_of("merge", "in", "local")))
        Path("in/shards/base-00002-of-00003.safetensors").unlink()
        with pytest.raises(PrepError, match="is missing: base-00002"):
            made(f"{line}_again")


def test_a_url_that_went_through_path_is_masked():
    assert redact(str(Path("http://me:HUSH@host/a?sig=HUSH"))) == "http://***@host/a?***"
    assert redact(str(Path("/data", "s3://me:HUSH@bucket/a"))) == "/data/s3://***@bucket/a"
    for harmless in "/data/s3:/bucket/a", "/usr/bin:/bin:/home/me@lab", "me@host:/a@b":
        assert redact(harmless) == harmless
