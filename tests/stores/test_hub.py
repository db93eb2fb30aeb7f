"""The hub's protocol and plain URLs, against stand-ins on loopback."""

import time
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import HfApi, constants
from huggingface_hub.utils import parse_ratelimit_headers

import prep
from prep.core.errors import InputError, InputUnavailable
from prep.engine.lineage import find
from prep.stores import retry
from prep.stores.hub import HubModel, Repository
from prep.stores.retry import RemoteError
from prep.stores.store import open_store
from tests.gguf_made import write_gguf
from tests.hub_server import TOKEN, HubServer
from tests.servers import FileServer

DATA = bytes(range(256))
URL = "hf://datasets/org/web/a.bin"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HubServer(tmp_path / "hub") as hub:
        template = f"{hub.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(retry, "FIRST_PAUSE", 0.0002)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        folder = hub.commit("org/web")
        for name in "a.bin", "b.bin", "c.bin", "notes.md":
            (folder / name).write_bytes(DATA)
        yield hub


def seen(hub, action):
    return [request for request in hub.requests if f"/{action}/" in request.path]


def fail_once(hub, action, fault, skip=0):
    hub.fault_for = lambda request: fault if seen(hub, action)[skip:] == [request] else None


@pytest.mark.parametrize("header", ['"api";r=0;t=55', '"resolvers" ; r = 0 ; t = 299'])
def test_the_pause_after_a_429_is_that_of_the_hubs_own_client(header):
    expected = parse_ratelimit_headers({"RateLimit": header}).reset_in_seconds + 1
    assert retry.status_fault(429, {"RateLimit": header}).pause == expected


@pytest.mark.parametrize(
    ("status", "headers", "pause"),
    [
        (429, {"RateLimit": '"api";r=9;t=200, "resolvers";t=20;r=0'}, 21),
        (429, {"RateLimit": '"api";r=9;t=200', "Retry-After": "3"}, 3),
        (429, {"RateLimit": "soon"}, 0),
        (429, {"RateLimit": f'"api";r=0;t={"9" * 5000}'}, 3600),
        (503, {"RateLimit": '"api";r=0;t=200'}, 0),
    ],
)
def test_only_a_spent_quota_is_waited_for(status, headers, pause):
    assert retry.status_fault(status, headers).pause == pause


@pytest.mark.parametrize("action", ["tree", "resolve"])
def test_a_rate_limit_is_waited_out(hub, action):
    hub.rate_limit, started = '"api";r=0;t=0', time.monotonic()
    fail_once(hub, action, 429)
    assert find(URL)[0].read(0, 256) == DATA
    assert time.monotonic() - started >= 1


@pytest.mark.parametrize("url", [URL, "{hub}/datasets/org/web/resolve/main/a.bin"])
def test_one_signed_url_serves_every_range(hub, url):
    hub.cdn.uses = 100
    [file] = find(url.format(hub=hub.url))
    assert b"".join(file.read(start, 32) for start in range(0, 256, 32)) == DATA
    [resolved] = seen(hub, "resolve")
    assert "range" not in resolved.headers


@pytest.mark.parametrize("name", ["a.bin", "notes.md"], ids=["redirected", "served by the hub"])
def test_a_renewed_token_is_picked_up_and_stays_on_the_hub(hub, name):
    hub.gated, hub.cdn.uses = {"org/web"}, 1
    Path("token").write_text(TOKEN)
    [file] = find(f"hf://datasets/org/web/{name}")
    assert file.read(0, 8) == DATA[:8]
    hub.token = "hf_" + "n" * 34
    with pytest.raises(InputError, match="hf auth login"):
        file.read(8, 8)
    Path("token").write_text(hub.token)
    assert file.read(8, 8) == DATA[8:16]
    assert not any("authorization" in request.headers for request in hub.cdn.requests)


def test_a_listing_that_hangs_resumes_at_its_page_or_fails(hub, monkeypatch):
    monkeypatch.setattr(retry, "TIMEOUT", 0.5)
    fail_once(hub, "tree", "hang", skip=1)
    theirs = {"a.bin": 256, "b.bin": 256, "c.bin": 256, "notes.md": 256}
    assert {file.url.rpartition("/")[2]: file.size for file in find("hf://datasets/org/web")} == theirs
    assert [request.query.get("cursor") for request in seen(hub, "tree")][:3] == [None, "2", "2"]
    hub.fault_for = lambda request: "hang" if "/tree/" in request.path else None
    with pytest.raises(InputError, match="Timeout"):
        find(URL)


def test_the_clients_own_listings_time_out_too(hub, monkeypatch):
    monkeypatch.setattr(retry, "TIMEOUT", 0.5)
    fail_once(hub, "tree", "hang")
    listing = Repository("dataset", "org/web").call(
        lambda: HfApi().list_repo_files("org/web", repo_type="dataset")
    )
    assert len(listing) == 4


@pytest.mark.parametrize("options", [{}, {"ranges": False}, {"ranges": False, "lengths": False}])
def test_a_url_without_a_version_is_known_by_its_content(options):
    write_gguf("m.gguf", {"a": np.ones(4, "f4")})
    with FileServer(".", **options) as server:
        server.etags = False
        keys = {"input": f"{server.url}/m.gguf", "tensors": "all", "out": "out", "tracking": "none"}
        assert len({prep.run("gguf_extract", **keys)[0].created for _ in range(2)}) == 1
        write_gguf("m.gguf", {"a": np.zeros(4, "f4")})
        with pytest.raises(prep.PrepError, match=r"m\.gguf changed"):
            prep.run("gguf_extract", **keys)


def test_a_mirror_that_lists_only_branches_gives_the_files_of_the_commit(monkeypatch):
    def page(url):
        if "/tree/main" not in url:
            raise RemoteError(url, "it has no such file or folder")
        return {"model.safetensors": 8}, None

    monkeypatch.setattr("prep.stores.hub._listing_page", page)
    monkeypatch.setattr(Repository, "commit", lambda self, _, pins: pins.get(self.url, "a" * 40))
    assert HubModel.latest("org/model", {}).listing["model.safetensors"].version == "a" * 40
    with pytest.raises(InputUnavailable):  # main is no longer the pinned commit
        HubModel.latest("org/model", {"hf://org/model": "b" * 40})


def test_the_hub_and_a_web_server_are_stores(hub):
    content = find(URL)[0].read(0, 99)
    assert "a.bin" in open_store("hf://datasets/org/web").listdir()[0]
    for folder in "hf://datasets/org/web", f"{hub.url}/datasets/org/web/resolve/main":
        store = open_store(folder)
        assert store.read("a.bin", 0, 99) == open_store(f"{folder}/a.bin").file().read(0, 99) == content
        assert store.stat("absent") is store.at("absent").stat("a.bin") is None
