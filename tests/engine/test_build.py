import errno
import fcntl
import hashlib
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from prep import PrepError
from prep.engine import manifest
from prep.engine.manifest import Manifest
from tests.corpora import contents
from tests.engine.toy import Toy

ADDITIVE = {"additive": True}


@pytest.fixture
def toy():
    Path("source").write_text("x")
    return Toy()


def files(word="a", count=3):
    return {f"{n}.txt": f"{word} {n}.txt x".encode() for n in range(count)}


def stop_at(name):
    def hook(each):
        if each == name:
            raise KeyboardInterrupt

    return hook


def test_the_manifest_describes_the_files_and_no_work_is_left(toy):
    toy.run()
    body = json.loads(Path("out/toy.prep.json").read_text())
    assert (body["schema"], body["task"], body["settings"]) == (2, "toy", {"word": "a", "count": 3})
    assert {(f["path"], f["bytes"], f["sha256"]) for f in body["files"]} == {
        (name, len(data), hashlib.sha256(data).hexdigest()) for name, data in files().items()
    }
    assert sorted(os.listdir("out")) == [*files(), "toy.prep.json"]


def test_the_same_request_does_no_work_even_forced_moved_or_touched(toy):
    toy.run()
    toy.made.clear()
    shutil.copytree("out", "copy", copy_function=shutil.copy)
    assert all(toy.run(**keys).reused for keys in ({}, {"force": True}, {"out": "copy"}, {"word": "a"}))
    assert toy.made == []


def test_reuse_writes_nothing(toy, monkeypatch):
    toy.run()
    os.utime("out/0.txt", (0, 0))

    def read_only(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "mkdir", read_only)
    assert toy.run().reused


def test_only_what_is_damaged_or_missing_is_rebuilt(toy, caplog):
    toy.run()
    toy.made.clear()
    Path("out/0.txt").write_text("b 0.txt x")
    os.utime("out/0.txt", (1, 1))
    os.remove("out/2.txt")
    toy.run()
    assert (contents("out"), toy.made) == (files(), ["0.txt", "2.txt"])
    assert "damaged or missing" in caplog.text


def test_a_damaged_manifest_is_rebuilt_but_does_not_license_overwriting(toy):
    toy.run()
    Path("out/toy.prep.json").write_text("{")
    with pytest.raises(PrepError, match="no record"):
        toy.run(word="b")
    assert toy.run(force=True).built
    Path("out/toy.prep.json").write_text("[]")
    assert toy.run().built
    assert contents("out") == files()


def test_another_request_is_refused_by_name_until_forced(toy):
    toy.run()
    with pytest.raises(PrepError, match='word was "a" and is now "b"'):
        toy.run(word="b")
    with pytest.raises(PrepError, match=r"it owns 0\.txt"):
        toy.run(name="other")
    assert contents("out") == files()
    toy.run(word="b", count=2, force=True)
    assert contents("out") == files("b", 2)


def test_a_changed_input_is_refused(toy):
    toy.run()
    Path("source").write_text("yy")
    with pytest.raises(PrepError, match="source changed"):
        toy.run()


def test_an_input_that_changes_during_the_run_publishes_nothing(toy):
    toy.before_each = lambda name: Path("source").write_text("x" + name)
    with pytest.raises(PrepError, match="changed or vanished"):
        toy.run()
    assert os.listdir("out") == [".prep"]


def test_a_users_files_stay_and_are_replaced_only_by_force(toy):
    Path("out").mkdir()
    Path("out/1.txt").write_text("mine")
    Path("out/notes").write_text("mine too")
    with pytest.raises(PrepError, match=r"1\.txt"):
        toy.run()
    assert sorted(os.listdir("out")) == ["1.txt", "notes"]
    toy.run(force=True)
    assert contents("out") == files() | {"notes": b"mine too"}


def test_an_input_is_never_overwritten(toy):
    Path("out").mkdir()
    Path("out/1.txt").write_text("mine")
    Path("link").symlink_to("out/1.txt")
    with pytest.raises(PrepError, match="never overwritten"):
        toy.run(source="link", force=True)


def test_the_old_artifact_stays_while_its_replacement_resumes(toy):
    toy.run()
    with pytest.raises(KeyboardInterrupt):
        Toy(before_each=stop_at("2.txt")).run(word="b", force=True)
    assert toy.run().reused
    toy.made.clear()
    toy.run(word="b", force=True)
    assert (contents("out"), toy.made) == (files("b"), ["2.txt"])


def test_unfinished_work_of_another_request_is_kept_until_forced(toy):
    with pytest.raises(KeyboardInterrupt):
        Toy(before_each=stop_at("2.txt")).run()
    with pytest.raises(PrepError, match="unfinished work"):
        toy.run(word="b")
    toy.run(word="b", force=True)
    assert contents("out") == files("b")


@pytest.mark.parametrize("target", [{}, ADDITIVE])
def test_a_crash_at_every_step_never_mixes_two_runs(toy, target):
    for step in itertools.count():
        out = f"out{step}"
        toy.run(out, target=target)
        if (child := os.fork()) == 0:
            left = itertools.count(step, -1)
            for name in ("replace", "rename", "unlink", "fsync", "rmdir"):
                real = getattr(os, name)
                setattr(
                    os,
                    name,
                    lambda *a, real=real, left=left, **k: real(*a, **k) if next(left) else os._exit(9),
                )
            toy.run(out, word="b", force=True, target=target)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        seen = {name: data for name, data in contents(out).items() if not name.startswith(".prep")}
        assert seen.items() <= files("a").items() or seen.items() <= files("b").items()
        if Path(out, "toy.prep.json").exists():
            assert seen == files(Manifest.read(Path(out, "toy.prep.json")).settings["word"])
        assert "2.txt" not in seen or len(seen) == 3
        toy.run(out, word="b", force=True, target=target)
        assert contents(out) == files("b")
        if status == 0:
            break
    assert step > 20


def test_too_little_space_is_found_first(toy):
    with pytest.raises(PrepError, match="Not enough disk space"):
        toy.run(target={"size": 10**18})
    assert toy.made == []


def test_an_additive_artifact_publishes_at_once_and_grows(toy):
    with pytest.raises(KeyboardInterrupt):
        Toy(before_each=stop_at("1.txt")).run(target=ADDITIVE)
    assert Path("out/0.txt").exists()
    toy.run(count=2, target=ADDITIVE)
    [grown] = toy.run(count=4, target=ADDITIVE).built
    assert (toy.made, len(grown.files)) == (["1.txt", "2.txt", "3.txt"], 4)
    assert toy.run(count=1, target=ADDITIVE).reused
    assert contents("out") == files(count=4)


def test_ranks_meet_in_any_order_and_the_last_one_commits(toy):
    assert toy.run(rank=2, world=3).missing_ranks == [0, 1]
    assert toy.run(rank=0, world=3).missing_ranks == [1]
    assert toy.run(rank=0, world=2).missing_ranks == [1]
    assert toy.run(rank=1, world=2).built
    assert (contents("out"), sorted(toy.made)) == (files(), list(files()))


@pytest.mark.parametrize("flock", [True, False])
def test_a_second_job_on_the_same_files_is_refused(toy, flock, monkeypatch, caplog):
    def unsupported(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    def rival(name):
        for keys in ({}, {"word": "b", "force": True}):
            with pytest.raises(PrepError, match="already running"):
                Toy().run(**keys)

    if not flock:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    toy.before_each = rival
    toy.run()
    assert contents("out") == files()
    assert ("no flock" in caplog.text) != flock


def test_long_lists_move_beside_the_manifest(toy, monkeypatch):
    monkeypatch.setattr(manifest, "INLINE_LIMIT", 2)
    toy.run()
    assert len(Path("out/toy.prep.files.jsonl").read_text().splitlines()) == 3
    assert len(toy.run().reused[0].files) == 3
    toy.run(count=1, force=True)
    assert contents("out") == files(count=1)


def test_a_manifest_cannot_name_files_outside_its_folder(toy):
    toy.run()
    Path("precious").write_text("")
    Path("out/toy.prep.json").write_text(
        Path("out/toy.prep.json").read_text().replace('"0.txt"', '"../precious"')
    )
    toy.run(word="b", force=True)
    assert Path("precious").exists()


@pytest.mark.parametrize("link", ["out", "folder/.prep"])
def test_a_broken_link_in_the_way_is_an_error_and_no_hang(toy, link):
    Path("folder").mkdir()
    Path(link).symlink_to("nowhere/at/all")
    with pytest.raises((PrepError, OSError)):
        toy.run(out=link.partition("/")[0])


@pytest.mark.parametrize("target", [{}, ADDITIVE, {"adopts": True}, ADDITIVE | {"adopts": True}])
def test_a_file_that_appears_during_the_run_is_not_overwritten(toy, target):
    toy.before_each = lambda name: Path("out/2.txt").write_text("mine")
    with pytest.raises(PrepError, match="no record"):
        toy.run(target=target)
    assert Path("out/2.txt").read_text() == "mine"


def test_an_additive_artifact_stays_until_its_replacement_has_a_file(toy):
    toy.run(target=ADDITIVE)
    with pytest.raises(KeyboardInterrupt):
        Toy(before_each=stop_at("0.txt")).run(word="b", force=True, target=ADDITIVE)
    assert contents("out") == files()


def test_nothing_is_published_from_an_input_that_has_changed(toy):
    toy.before_each = lambda name: name == "1.txt" and Path("source").write_text("changed")
    with pytest.raises(PrepError, match="changed or vanished"):
        toy.run(target=ADDITIVE)
    assert sorted(os.listdir("out")) == [".prep", "0.txt"]


@pytest.mark.parametrize("damaged", [".prep/toy/request.json", ".prep/toy/journal@*"])
def test_published_files_outlive_a_damaged_record(toy, damaged):
    with pytest.raises(KeyboardInterrupt):
        Toy(before_each=stop_at("2.txt")).run(target=ADDITIVE)
    next(Path("out").glob(damaged)).write_text("junk")
    toy.run(target=ADDITIVE)
    assert contents("out") == files()


def test_a_rank_that_meets_its_own_jobs_finisher_is_no_error(toy):
    toy.run(rank=0, world=2)
    os.remove(
        next(path for path in Path("out/.prep/toy").glob("*@*") if path.read_bytes() == files()["0.txt"])
    )
    met = []
    toy.before_each = lambda name: name == "0.txt" and met.append(Toy().run(rank=0, world=2))
    assert toy.run(rank=1, world=2).built
    assert [each.complete for each in met] == [False]


def test_signing_off_a_smaller_request_does_not_count_for_a_larger_one(toy):
    toy.run(rank=0, world=2, count=2, target=ADDITIVE)
    assert toy.run(rank=1, world=2, count=8, target=ADDITIVE).missing_ranks == [0]


def test_work_from_a_changed_input_is_not_resumed_when_the_input_is_put_back(toy):
    shutil.copy2("source", "backup")
    toy.before_each = lambda name: name == "1.txt" and Path("source").write_text("changed")
    with pytest.raises(PrepError, match="changed or vanished"):
        toy.run()
    os.replace("backup", "source")
    Toy().run()
    assert contents("out") == files()


def test_mending_an_artifact_hashes_each_touched_file_once(toy, monkeypatch):
    toy.run()
    Path("out/1.txt").write_text("b 1.txt x")
    for name in files():
        os.utime(Path("out", name), (1, 1))
    hashed, real = [], manifest.has_hash
    monkeypatch.setattr(
        manifest, "has_hash", lambda file, hash: hashed.append(Path(file.input.path).name) or real(file, hash)
    )
    toy.run()
    assert (sorted(hashed), contents("out")) == (list(files()), files())


def test_a_full_disk_never_leaves_an_additive_artifact_without_old_or_new(toy, monkeypatch):
    def full(self, record):
        raise OSError(errno.ENOSPC, "No space left on device")

    toy.run(target=ADDITIVE)
    monkeypatch.setattr("prep.engine.journal.Journal.append", full)
    with pytest.raises(OSError, match="No space"):
        toy.run(word="b", force=True, target=ADDITIVE)
    assert contents("out") == files()


def copy_project(monkeypatch):
    """Copy the working folder as `cp -r` does, with new times, and go on in the copy."""
    copy = Path.cwd().with_name(f"{Path.cwd().name}-copy")
    shutil.copytree(".", copy, copy_function=shutil.copyfile)
    monkeypatch.chdir(copy)


def forget_input_hashes():
    path = Path("out/toy.prep.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"input_hashes": []}))


@pytest.mark.parametrize("target", [{}, ADDITIVE])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_copied_project_is_up_to_date_and_its_input_is_hashed_once(toy, monkeypatch, target, ranks):
    for rank in range(ranks):
        toy.run(target=target, rank=rank, world=ranks)
    copy_project(monkeypatch)
    assert toy.run(target=target).reused
    monkeypatch.setattr("prep.engine.decide.content_hash", None)
    assert toy.run(target=target).reused and len(toy.made) == 3


def test_a_moved_input_is_the_same_request_and_another_input_is_not(toy):
    toy.run()
    Path("elsewhere").mkdir()
    shutil.copyfile("source", "elsewhere/source")
    assert toy.run(source="elsewhere/source").reused
    Path("source").write_text("y")
    with pytest.raises(PrepError, match="another artifact"):
        toy.run()


@pytest.mark.parametrize("target", [{}, ADDITIVE])
def test_without_a_hash_on_record_the_output_decides(toy, monkeypatch, target):
    toy.run(target=target)
    forget_input_hashes()
    copy_project(monkeypatch)
    before = Path("out/0.txt").stat().st_mtime_ns
    toy.run(target=target)
    assert target or Path("out/0.txt").stat().st_mtime_ns == before
    assert toy.run(target=target).reused and not Path("out/.prep").exists()
    forget_input_hashes()
    Path("source").write_text("y")
    with pytest.raises(PrepError, match="source changed"):
        toy.run(target=target)
    assert contents("out") == files()


def test_a_refused_request_does_not_block_the_corrected_one(toy):
    def refuse(name):
        if name == "2.txt":
            raise PrepError("This word cannot work.")

    with pytest.raises(PrepError, match="cannot work"):
        Toy(before_each=refuse).run()
    toy.run(word="b")
    assert contents("out") == files("b")
