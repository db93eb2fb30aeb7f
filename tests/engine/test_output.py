"""`out` as a URL, on fsspec's in-memory file system. tests/stores/test_s3_output.py uses a real S3 server."""

import inspect
import itertools
import json
import os
import shutil
import threading
import uuid
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from prep.cli.main import main
from prep.cli.run import run_job
from prep.core.errors import ConflictError, OutputError, PrepError, SettingsError
from prep.engine import build, decide, locks, uploads
from prep.engine.lineage import find
from prep.engine.output import OutputFolder
from prep.engine.stage import work_stem
from prep.stores.object_stores import errors_translated, parts_to_copy
from prep.stores.store import ObjectStore, StoreError
from tests.faults.jobs import line_of, make_inputs, request

pytestmark = pytest.mark.usefixtures("short_lease")


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4().hex}/out"


def run(task, out, more="", inputs="in"):
    return run_job(request(f"{line_of(task, inputs, out)} {more}"))


def stored(url):
    """Return every object below a URL or a folder, by name."""
    filesystem, root = fsspec.core.url_to_fs(str(url))
    return {name.removeprefix(f"{root}/"): filesystem.cat_file(name) for name in filesystem.find(root)}


def data(url):
    return {name: content for name, content in stored(url).items() if ".prep" not in name}


def put(url, content):
    with fsspec.open(url, "wb") as file:
        file.write(content)


class Failing:
    """Makes every change to the store fail from the given one on, as if the process had died there."""

    def __init__(self, patch, after):
        self.left = after
        patch.setattr(locks, "RENEWAL_SECONDS", 60)  # or the number of requests would depend on time
        patch.setattr(locks, "EXPIRY_SECONDS", 360)
        for name in "create", "write", "upload", "move", "delete":
            patch.setattr(ObjectStore, name, self.guarded(getattr(ObjectStore, name)))

    def guarded(self, method):
        def call(*arguments):
            self.left -= 1
            if self.left < 0:
                raise StoreError("gone")
            return method(*arguments)

        return call


@pytest.mark.peer  # for its time
@pytest.mark.parametrize("task", ["shard", "gguf_extract"])
@pytest.mark.parametrize("keeps_staging", [True, False])
def test_a_replacement_that_stops_at_any_request_resumes_to_the_same_bytes(task, keeps_staging, monkeypatch):
    monkeypatch.setattr(uploads, "JOURNAL_SECONDS", 0)
    for seed, name in enumerate(["old", "in"]):
        make_inputs(task, name, seed)
        run(task, f"local_{name}", inputs=name)
    old, new = data("local_old"), data("local_in")
    assert old.keys() == new.keys() and old != new
    run(task, template := f"memory://{uuid.uuid4().hex}", inputs="old")
    for after in itertools.count():
        url = f"memory://{uuid.uuid4().hex}"
        for name, content in stored(template).items():
            put(f"{url}/{name}", content)
        threads = set(threading.enumerate())
        with monkeypatch.context() as patch:
            store = Failing(patch, after)
            try:
                run(task, url, "force=true")
            except OutputError:
                for thread in set(threading.enumerate()) - threads:
                    thread.join(5)
        found = data(url)
        assert found.items() <= old.items() or found.items() <= new.items(), after
        if any(name.endswith(".prep.json") for name in stored(url)):
            assert found in (old, new), after
        if not keeps_staging:
            shutil.rmtree("outputs/.staging")
        run(task, url, "force=true")
        assert data(url) == new, after
        assert not [name for name in stored(url) if name.startswith(".prep/")], after
        if store.left >= 0:
            break
    assert after > 15


def test_the_same_request_reads_no_data_even_on_another_machine(url, monkeypatch):
    make_inputs("shard", "in", 0)
    assert run("shard", url).state == "built"
    shutil.rmtree("outputs")
    read, original = [], MemoryFileSystem.cat_file
    monkeypatch.setattr(
        MemoryFileSystem, "cat_file", lambda *given, **span: read.append(given[1]) or original(*given, **span)
    )
    result = run("shard", url)
    assert result.state == "reused" and url in result.log
    assert read and all(name.endswith(".prep.json") for name in read)
    assert result.manifests()[0].location.startswith(url)


def test_a_damaged_or_missing_object_is_written_again(url):
    make_inputs("shard", "in", 0)
    run("shard", url)
    right = data(url)
    first, second, *_ = sorted(right)
    put(f"{url}/{first}", bytes(len(right[first])))
    fsspec.filesystem("memory").rm(f"{url}/{second}")
    assert run("shard", url).state == "built"
    assert data(url) == right


def test_another_request_and_unknown_objects_are_refused_until_forced(url):
    make_inputs("tokenize", "in", 0)
    put(f"{url}/train.bin", b"mine")
    put(f"{url}/notes.txt", b"mine")
    with pytest.raises(ConflictError, match=f"{url} holds files .* train.bin"):
        run("tokenize", url)
    assert stored(url) == {"train.bin": b"mine", "notes.txt": b"mine"}
    run("tokenize", url, "force=true")
    with pytest.raises(ConflictError, match=f"{url} holds another artifact"):
        run("tokenize", url, "format=npy")
    run("tokenize", url, "format=npy force=true")
    run("tokenize", "local", "format=npy")
    assert data(url) == data("local") | {"notes.txt": b"mine"}


def test_staging_holds_only_the_files_being_uploaded(url, monkeypatch):
    monkeypatch.setattr(uploads, "WAITING_BYTES", 1)
    make_inputs("tokenize", "in", 0)
    held, original = [], ObjectStore.upload
    no_output = {"journal", work_stem("val-hashes"), work_stem("read-hashes")}

    def upload(store, name, source):
        held.append(sum(path.name.split("@")[0] not in no_output for path in source.parent.glob("*@*")))
        original(store, name, source)

    monkeypatch.setattr(ObjectStore, "upload", upload)
    run("tokenize", url, "staging=scratch format=npy shard_tokens=100")
    assert len(data(url)) > 20 and max(held) <= 5
    assert [path.suffix for path in Path("scratch").rglob("*") if path.is_file()] == [".json"]


def test_a_dry_run_writes_nothing_and_sees_the_store(url, capsys):
    make_inputs("shard", "in", 0)
    run("shard", url, "dry_run=true")
    assert not stored(url) and not Path("outputs").exists()
    run("shard", url)
    run("shard", url, "dry_run=true")
    assert "up to date" in capsys.readouterr().out


def test_a_pipeline_gives_each_step_a_folder_under_its_url(url):
    make_inputs("shard", "in", 0)
    steps = {name: {"task": "shard", "input": f"in/{name}.safetensors"} for name in ("base", "tuned")}
    Path("steps.yaml").write_text(json.dumps(steps))
    assert main(["task=pipeline", "steps=steps.yaml", f"out={url}", "tracking=none"]) == 0
    assert {name.partition("/")[0] for name in data(url)} == {"base", "tuned"}


@pytest.mark.parametrize(
    ("out", "error", "words"),
    [
        ("https://127.0.0.1/out", SettingsError, "cannot be an HTTP address"),
        ("s3://bucket/out?X-Amz-Signature=hunter2", SettingsError, "cannot have a query"),
        ("nosuch://bucket/out", OutputError, "Cannot write to nosuch://bucket/out: Protocol not known"),
    ],
)
def test_a_url_that_cannot_be_written_is_named(out, error, words):
    make_inputs("shard", "in", 0)
    with pytest.raises(error, match=words):
        run("shard", out)


def test_parts_cover_a_file_of_terabytes_within_the_limits_of_s3():
    spans = [uploads.span(number) for number in range(10_000)]
    assert spans[0].start == 0 and spans[-1].stop > 4e12
    assert all(before.stop == after.start for before, after in itertools.pairwise(spans))
    assert all(5 << 20 <= len(each) <= 5 << 30 for each in spans)


@pytest.mark.parametrize("size", [(128 << 20) + 1, 525 * 10**9, 5 << 40])
def test_an_object_of_any_size_is_copied_within_the_limits_of_s3(size):
    parts = parts_to_copy(size)
    assert len(parts) <= 10_000 and (parts[0].start, parts[-1].stop) == (0, size)
    assert all(a.stop == b.start and 5 << 20 <= len(a) <= 5 << 30 for a, b in itertools.pairwise(parts))


def during_the_first_upload(monkeypatch, action):
    calls, upload = itertools.count(), ObjectStore.upload

    def interrupted(*given):
        if not next(calls):
            action()
        upload(*given)

    monkeypatch.setattr(uploads, "AT_ONCE", 1)
    monkeypatch.setattr(ObjectStore, "upload", interrupted)


@pytest.mark.parametrize("inputs", ["in", "other"])
def test_a_job_from_another_machine_is_refused_while_one_runs_even_if_forced(url, inputs, monkeypatch):
    for seed, name in enumerate(["in", "other"]):
        make_inputs("shard", name, seed)
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 60)
    refusals = []

    def second_job():
        with pytest.raises(ConflictError, match="from another machine") as refusal:
            run("shard", url, "staging=elsewhere force=true", inputs)
        refusals.append(refusal)

    during_the_first_upload(monkeypatch, second_job)
    run("shard", url)
    run("shard", "local")
    assert refusals and data(url) == data("local") and len(stored(url)) == len(stored("local"))


@pytest.mark.parametrize("task", ["shard", "gguf_extract"])
def test_a_frozen_job_that_wakes_changes_nothing_of_the_one_that_replaced_it(url, task, monkeypatch):
    for seed, name in enumerate(["in", "other"]):
        make_inputs(task, name, seed)
    run(task, "local", inputs="other")
    monkeypatch.setattr(locks.Lease, "_keep_renewing", lambda *_: None)
    during_the_first_upload(monkeypatch, lambda: run(task, url, "staging=elsewhere force=true", "other"))
    with pytest.raises(ConflictError):
        run(task, url, "force=true")
    assert data(url) == data("local")
    assert run(task, url, inputs="other").state == "reused"


def test_an_input_is_not_overwritten_through_a_file_url():
    make_inputs("average", "in", 0)
    before = data("in")
    with pytest.raises(ConflictError, match=r"base\.safetensors is an input"):
        run("average", Path("in").absolute().as_uri(), "name=base force=true")
    assert data("in") == before


def test_a_file_url_leaves_no_work_folder():
    make_inputs("shard", "in", 0)
    run("shard", Path("there").absolute().as_uri())
    run("shard", "local")
    assert sorted(os.listdir("there")) == sorted(os.listdir("local")) and data("there") == data("local")


@pytest.mark.parametrize(
    ("out", "words"),
    [
        ("s3://me:hunter2@bucket/out", "AWS_SECRET_ACCESS_KEY"),
        ("s3://me:hunter2/hunter3@bucket/out", "AWS_SECRET_ACCESS_KEY"),
        ("s3:///out", "names no bucket"),
    ],
)
def test_an_s3_url_without_a_plain_bucket_is_refused_before_any_request(out, words, monkeypatch):
    monkeypatch.setattr(fsspec.core, "url_to_fs", None)
    for use in ObjectStore(out).files, lambda: find(out):
        with pytest.raises(PrepError, match=words) as refusal:
            use()
        assert "hunter" not in str(refusal.value)


def test_a_password_that_a_back_end_repeats_is_masked():
    with (
        pytest.raises(PrepError, match=r"cannot log in with '\*\*\*'"),
        errors_translated("ftp://me:hunter2@127.0.0.1/out"),
    ):
        raise OSError("cannot log in with 'hunter2'")


def test_a_file_gets_its_name_only_once_the_store_has_its_record(url, monkeypatch):
    make_inputs("gguf_extract", "in", 0)
    monkeypatch.setattr(uploads, "AT_ONCE", 1)
    recorded, original = [], ObjectStore.move

    def move(store, source, name):
        if ".prep" not in name:
            journals = b"".join(content for each, content in stored(url).items() if "journal@" in each)
            recorded.append(name.encode() in journals)
        original(store, source, name)

    monkeypatch.setattr(ObjectStore, "move", move)
    run("gguf_extract", url)
    assert recorded == [True] * 4


def test_a_job_that_fails_still_publishes_the_files_that_it_finished(url, monkeypatch):
    make_inputs("gguf_extract", "in", 0)
    kept, original = [], uploads.UploadingStage.keep

    def keep(stage, file, *more):
        if "blk_3" in file.name:
            raise OutputError("a bad tensor")
        kept.append(entry := original(stage, file, *more))
        return entry

    monkeypatch.setattr(uploads.UploadingStage, "keep", keep)
    with pytest.raises(OutputError, match="a bad tensor"):
        run("gguf_extract", url)
    assert kept and data(url).keys() == {entry.path for entry in kept}


def test_what_prep_wrote_to_a_store_is_read_as_it_is_from_a_folder(url):
    for name, texts in {"a": ["one", "two"], "b": ["two", "three"]}.items():
        put(f"{url}/{name}.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    line = f"task=clean dataset.path={url} dedup=exact out={url}/cleaned workers=1"
    assert [run_job(request(line)).state for _ in range(2)] == ["built", "reused"]
    assert [file.url for file in find(f"{url}/cleaned")] == [
        f"{url}/cleaned/{name}" for name in data(f"{url}/cleaned") if name.startswith("kept/")
    ]
    [removed] = find(f"{url}/cleaned/removed")
    assert find(removed.url)
    fsspec.filesystem("memory").rm(f"{url}/cleaned/kept", recursive=True)
    with pytest.raises(PrepError, match=r"is damaged or missing\. Run task=clean again"):
        find(f"{url}/cleaned")


def test_text_that_a_store_holds_beside_or_below_the_source_is_not_left_out_silently(url):
    for name in "raw/a", "web/b":
        put(f"{url}/{name}.jsonl", json.dumps({"text": f"The text of {name}."}).encode())
    run_job(request(f"task=clean dataset.path={url}/raw dedup=exact out={url}/web/cleaned"))
    cases = ("web", "that prep wrote", "cleaned"), ("web/cleaned", "beside the output", "late.jsonl")
    for source, unread, name in cases:
        line = f"task=clean dataset.path={url}/{source} dedup=exact"
        with pytest.raises(PrepError, match=rf"(?s){unread}.*dataset\.exclude"):
            run_job(request(line))
        assert run_job(request(f"{line} dataset.exclude={name}")).state == "built"
        put(f"{url}/web/cleaned/late.jsonl", b'{"text": "Added later."}')


def test_mix_reads_an_artifact_at_a_url(url):
    make_inputs("tokenize", "in", 0)
    for place, out in (url, "from_store"), ("tokens", "from_folder"):
        run("tokenize", place)
        run_job(request(f"task=mix inputs={place} shuffle=true out={out}"))
    assert Path("from_store/train.bin").read_bytes() == Path("from_folder/train.bin").read_bytes() != b""


@pytest.mark.parametrize("in_store", [False, True])
def test_a_forced_rank_does_not_remove_what_another_publishes_meanwhile(url, in_store, monkeypatch):
    out = url if in_store else "out"
    for seed, name in enumerate(["old", "in"]):
        make_inputs("gguf_extract", name, seed)
    run("gguf_extract", "right")
    run("gguf_extract", out, inputs="old")
    ranks = "force=true layout.world_size=2 layout.rank="
    lock, read_journals, calls = build.folder_lock, decide.published_by, itertools.count()

    def before_the_removal(folder):
        if inspect.stack(0)[1].function == "remove_old_files" and not next(calls):
            run("gguf_extract", out, f"{ranks}0")
            # Rank 0's records appear only while rank 1 lists the files.
            listed, present = [], OutputFolder.present
            monkeypatch.setattr(OutputFolder, "present", lambda *given: listed.append(1) or present(*given))
            monkeypatch.setattr(
                decide, "published_by", lambda folder: read_journals(folder) if listed else []
            )
        return lock(folder)

    monkeypatch.setattr(build, "folder_lock", before_the_removal)
    commit, removed = OutputFolder.commit, []
    monkeypatch.setattr(OutputFolder, "commit", lambda *given: removed.append(given[2]) or commit(*given))
    assert run("gguf_extract", out, f"{ranks}1").state == "built"
    assert [bool(names) for names in removed] == [True, False] and data(out) == data("right")
