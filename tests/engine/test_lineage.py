from dataclasses import dataclass
from pathlib import Path

import pytest

from prep.core.errors import ConflictError
from prep.core.settings import flag, key, text
from prep.engine.lineage import Correction, Revisions, inherited_faults
from prep.engine.manifest import Manifest
from prep.inspection.artifact import known_faults
from tests.engine import toy
from tests.engine.toy import Toy

ALL = ["0.txt", "1.txt", "2.txt"]
WRONG = Correction(2, "the second file is misspelt", lambda manifest: ["1.txt"])
ELSEWHERE = Correction(2, "other artifacts are misspelt", lambda manifest: [])


@pytest.fixture(autouse=True)
def source():
    Path("source").write_text("text")


def interrupt(**keys):
    def fail(name):
        if name == "2.txt":
            raise RuntimeError

    with pytest.raises(RuntimeError):
        Toy(before_each=fail).run(**keys)


def made(*corrections, **keys):
    task = Toy(corrections=corrections)
    task.run(**keys)
    return task.made


def test_an_affected_artifact_is_rebuilt_once_with_the_reason(caplog):
    made()
    assert made(WRONG) == ALL
    assert "the second file is misspelt" in caplog.text
    assert Manifest.read(Path("out/toy.prep.json")).revision == 2
    assert made(WRONG) == []


def test_an_unaffected_artifact_is_reused():
    made()
    assert made(ELSEWHERE) == []


def test_an_additive_artifact_loses_only_its_wrong_files():
    made(target={"additive": True})
    assert made(WRONG, target={"additive": True}) == ["1.txt"]
    assert made(WRONG, target={"additive": True}) == []


def test_a_correction_does_not_license_another_request():
    made()
    with pytest.raises(ConflictError, match="word was"):
        made(WRONG, word="b")
    Path("source").write_text("other text")
    with pytest.raises(ConflictError, match="changed"):
        made(WRONG)


@pytest.mark.parametrize("additive", [False, True])
def test_unfinished_work_of_an_older_revision_is_redone(additive):
    interrupt(target={"additive": additive})
    assert made(ELSEWHERE, target={"additive": additive}) == ALL


def _fails(manifest):
    raise FileNotFoundError("the source is gone")


@pytest.mark.parametrize("affected", [lambda manifest: None, _fails])
def test_a_test_that_cannot_tell_counts_as_yes(affected, caplog):
    made()
    unsure = Correction(2, "a file is misspelt", affected)
    [fault] = known_faults(Manifest.read(Path("out/toy.prep.json")), lambda task: Revisions([unsure]))
    assert fault.startswith("it may be affected by a known fault: a file is misspelt")
    assert made(unsure) == ALL and "may be affected" in caplog.text
    assert made(unsure) == []


def test_an_artifact_of_an_earlier_default_is_kept_and_the_message_names_its_value(monkeypatch):
    @dataclass(frozen=True)
    class Later(toy.Settings):
        word: str = key("b", text, "")
        added: bool = key(True, flag, "")

    made()
    monkeypatch.setattr(toy, "Settings", Later)
    with pytest.raises(ConflictError, match=r"To reuse it: word=a out=\S+out$"):
        made()
    assert made(word="a") == []
    assert made(word="b", force=True) == ALL


def test_a_damaged_artifact_of_an_older_revision_is_rebuilt_whole():
    made()
    Path("out/0.txt").unlink()
    assert made(ELSEWHERE) == ALL


def test_what_was_made_from_a_wrong_artifact_is_reported_and_rebuilt(caplog):
    def reported():
        return inherited_faults(Manifest.read(Path("next/toy.prep.json")), lambda task: Revisions([WRONG]))

    made()
    made(WRONG, out="next", source="out/1.txt")
    assert "misspelt" in reported()[0]
    made(WRONG)
    assert "misspelt" in reported()[0]
    assert made(WRONG, out="next", source="out/1.txt") == ALL
    assert "has been corrected" in caplog.text
    assert reported() == []
