"""`decide`, on descriptions of `out`. No file exists."""

from pathlib import Path

import pytest

from prep.core.errors import ConflictError
from prep.engine.claim import Unfinished
from prep.engine.decide import Comparison, Found, Match, decide
from prep.engine.job import Job, Target
from prep.engine.manifest import FileEntry, Manifest
from tests.engine.toy import Settings

TARGET = Target("toy", Settings(), [], ["a", "b"])
OLD = Manifest(Path("out/toy.prep.json"), "toy", {}, "", [], [FileEntry(name, 1, "") for name in "ab"], {})
BEGUN = {"task": "toy", "identity": {"word": "other"}, "inputs": "", "cwd": ""}


@pytest.mark.parametrize(
    ("found", "words", "removed"),
    [
        (Found(present=["a"]), "no record of writing: a", ["a"]),
        (Found(Comparison(Match.DIFFERENT, OLD, ["why"])), "artifact.*why", ["toy.prep.json", "b", "a"]),
        (Found(others=[OLD], present=["b"]), "it owns b", ["toy.prep.json", "b", "a"]),
        (Found(unfinished=Unfinished(BEGUN, has_progress=True)), "unfinished work of another request", []),
    ],
)
def test_what_is_not_the_requests_own_goes_only_with_force(found, words, removed):
    with pytest.raises(ConflictError, match=words):
        decide(Job("toy", Path("out")), TARGET, found)
    assert decide(Job("toy", Path("out"), force=True), TARGET, found).occupants.files_to_remove() == removed


@pytest.mark.parametrize("kind", ["input", "folder"])
def test_an_input_or_a_folder_stays_even_with_force(kind):
    with pytest.raises(ConflictError, match=f"is an? {kind}"):
        decide(Job("toy", Path("out"), force=True), TARGET, Found(present=["a"], **{f"{kind}s": {"a"}}))
