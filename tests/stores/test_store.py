"""A folder, an object store, the hub and a web server give a reader the same answers."""

import uuid
from pathlib import Path

import pytest

from prep.cli.run import run_job
from prep.core.errors import InputUnavailable
from prep.engine.lineage import folders_below, makers, manifest_paths, owner_of
from prep.engine.manifest import Manifest, intact, manifests_in
from prep.stores.store import open_store, split
from tests.faults.jobs import line_of, make_inputs, request

FILES = {"a.bin": b"0123456789", "sub/b.bin": b"b", "sub/deep/c.bin": b""}


@pytest.fixture(params=["folder", "file", "memory", pytest.param("s3", marks=pytest.mark.peer)])
def root(request):
    if request.param == "s3":
        return f"s3://{request.getfixturevalue('bucket')}/root"
    folder = Path("root").absolute()
    return {"folder": str(folder), "file": folder.as_uri(), "memory": f"memory://{uuid.uuid4().hex}/root"}[
        request.param
    ]


def test_a_store_lists_and_reads_what_was_written(root):
    store = open_store(root)
    assert store.listdir() == ([], []) and not store.files()
    for name, content in FILES.items():
        store.write(name, content)
    assert store.listdir() == (["a.bin"], ["sub"]) and store.at("sub").listdir() == (["b.bin"], ["deep"])
    assert {name: file.read(0, 99) for name, file in store.files().items()} == FILES
    assert sorted(store.files("sub")) == ["sub/b.bin", "sub/deep/c.bin"]
    assert (
        store.stat("sub") is store.stat("absent") is store.stat() is store.read_if_present("absent") is None
    )
    assert open_store(store.locate("a.bin")).listdir() == ([], [])
    assert open_store(store.locate("a.bin")).file().input == store.files()["a.bin"].input
    assert store.read("a.bin", 2, 5) == b"".join(store.file("a.bin").blocks(2, 5)) == b"234"
    with store.file("a.bin").open() as handle:
        handle.seek(-3, 2)
        assert handle.read() == b"789"
    for missing in store.read, store.file:
        with pytest.raises(FileNotFoundError, match="root/absent"):
            missing("absent")


def test_a_store_creates_moves_and_deletes(root):
    store = open_store(root)
    assert store.create("lease", b"mine") and not store.create("lease", b"theirs")
    store.move("lease", "new/name")
    assert list(store.files()) == ["new/name"] and store.read("new/name") == b"mine"
    for _ in range(2):
        store.delete("new/name")
    assert not store.files()


def test_an_artifact_is_found_and_checked_where_it_lies(root, monkeypatch):
    monkeypatch.setattr("prep.engine.manifest.INLINE_LIMIT", 1)
    make_inputs("shard", "in", 0)
    run_job(request(line_of("shard", "in", f"{root}/run")))
    [location] = manifest_paths(root)
    manifest = Manifest.read(location)
    assert manifests_in(f"{root}/run") == [manifest] == makers([manifest.as_input()])
    assert manifest.location == location and intact(manifest) == manifest
    assert [(str(store), bool(names)) for store, names in folders_below(root, print)] == [
        (root, False),
        (f"{root}/run", True),
    ]
    entry = manifest.files[0]
    assert owner_of(manifest.store.locate(entry.path)) == (manifest, entry)
    content = manifest.store.read(entry.path)
    manifest.store.write(entry.path, bytes(len(content)))
    assert intact(manifest) is None
    manifest.store.write(entry.path, content)
    assert entry.checked(f"{root}/run").sha256 == entry.sha256


def test_a_store_that_cannot_be_read_is_an_unavailable_input():
    with pytest.raises(InputUnavailable, match="Cannot read nosuch://bucket: Protocol not known"):
        open_store("nosuch://bucket").listdir()


@pytest.mark.parametrize(
    ("location", "parts"),
    [
        ("/a/b", ("/a", "b")),
        ("s3://bucket/a/", ("s3://bucket", "a")),
        ("s3://bucket", ("s3://bucket", "")),
        ("https://host/a/b?signed=x/y", ("https://host/a", "b?signed=x/y")),
    ],
)
def test_a_location_splits_into_its_folder_and_name(location, parts):
    assert split(location) == parts
