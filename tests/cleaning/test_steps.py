import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from prep.cleaning.filters import filter_name
from prep.cleaning.functions import UserFunction
from prep.cleaning.steps import Step, Verdict
from prep.core.errors import PrepError
from prep.engine.job import Target
from prep.text.batch import Batch
from tests.cleaning.made import batch, filters, judged

SENTENCES = "One is here. Two is here. Three is here. Four is here. Five is here."


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("lab", "limits")]:
        del sys.modules[name]


def write(files):
    for name, source in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(source)


def steps_returning(expression):
    imports = "import numpy as np, pyarrow as pa, pyarrow.compute as pc"
    write({"lab.py": f"{imports}\ndef keep(batch):\n    return {expression}\n"})
    return filters("lab:keep")


@pytest.mark.parametrize(
    "expression",
    [
        "pc.not_equal(batch['score'], 1)",
        "pa.array([False, True, False, True]).slice(1)",
        "pa.chunked_array([[True], [False, True]])",
        "batch['score'].to_numpy() != 1",
        "batch.to_pandas().score != 1",
        "[True, np.False_, True]",
    ],
)
def test_a_function_answers_with_booleans_of_any_library(expression):
    steps, given = steps_returning(expression), batch(["a", "b", "c"])
    removed, texts = judged(steps, given)
    assert removed == [None, ("lab:keep", "rejected"), None] and texts.to_pylist() == ["a", "c"]
    assert not steps[0].edits


@pytest.mark.parametrize(
    ("expression", "message", "line"),
    [
        ("[True]", "returned 1 values for 2 rows", 2),
        ("pa.array([True, None])", "returned nulls", 2),
        ("[True, None]", "returned nulls", 2),
        ("[1, 0]", "values of type int", 2),
        ("batch['score']", "values of type int64", 2),
        ("np.ones(2)", "values of type float64", 2),
        ("np.ones((2, 1), bool)", "shape (2, 1)", 2),
        ("True", "of type bool", 2),
        ("batch", "of type RecordBatch", 2),
        ("None", "returned None", 2),
        ("batch['title']", "failed: KeyError", 3),
        ("pc.greater(batch['text'], 1)", "failed: ArrowNotImplementedError", 3),
    ],
)
def test_a_wrong_answer_names_the_function_and_its_line(expression, message, line):
    with pytest.raises(PrepError, match="The filter lab:keep") as caught:
        judged(steps_returning(expression), ["a", "b"])
    assert message in str(caught.value) and f"lab.py, line {line}." in str(caught.value)


def test_a_function_sees_all_columns_of_the_kept_rows_with_earlier_edits():
    write({"lab.py": "seen = []\ndef keep(batch):\n    seen.append(batch)\n    return [False, True]"})
    steps = filters("c4", "lab:keep")
    texts = [f"Menu\n{SENTENCES}", "Short", f"{SENTENCES}[1]"]
    columns = pa.table({"score": range(3), "text": pa.chunked_array([texts[:1], texts[1:]])})
    removed, _ = judged(steps, batch(texts, columns=columns))
    assert [each and each[0] for each in removed] == ["lab:keep", "c4", None]
    judged(steps, [])
    (seen,) = sys.modules["lab"].seen
    assert isinstance(seen, pa.RecordBatch) and seen.to_pydict() == {"score": [0, 2], "text": [SENTENCES] * 2}


def test_the_columns_of_chats_are_passed_on_unchanged():
    columns = pa.table({"messages": [[{"role": "user"}], [{"role": "tool"}]]})
    steps = steps_returning("[row == {'messages': [{'role': 'user'}]} for row in batch.to_pylist()]")
    chats = Batch(pa.array(["a", "b"], pa.large_string()), 0, records=True, columns=columns)
    assert judged(steps, chats)[0] == [None, ("lab:keep", "rejected")]


def test_a_filter_counts_the_text_that_any_step_before_it_edited():
    shorten = Step(
        "", [], lambda d: Verdict(np.zeros(len(d.rows), bool), batch(["One."] * len(d.rows)).texts)
    )
    removed, _ = judged([*filters("c4"), shorten, *filters("c4")], [SENTENCES])
    assert removed == [("c4", "min_sentences")]


def test_names_are_checked():
    assert [filter_name(name) for name in ("c4", "lab.rules:keep")] == ["c4", "lab.rules:keep"]
    with pytest.raises(PrepError, match="Did you mean gopher_quality"):
        filter_name("gopher-quality")
    for name in "lab/rules.py:keep", "rules.py:keep", "lab.rules":
        with pytest.raises(PrepError, match=r"write lab\.rules:keep"):
            filter_name(name)


@pytest.mark.parametrize(
    ("source", "reference", "message"),
    [
        ("", "labs:keep", "no file for the module labs"),
        ("", "lab:keep", "has no attribute 'keep'"),
        ("keep = 3", "lab:keep", "not a function"),
        ("def keep(:", "lab:keep", r"SyntaxError.*lab\.py, line 1"),
        ("\nimport not_installed", "lab:keep", r"not_installed'\nIt was raised in .*lab\.py, line 2"),
    ],
)
def test_a_function_that_cannot_be_loaded_is_explained(source, reference, message):
    write({"lab.py": source})
    with pytest.raises(PrepError, match=message):
        UserFunction(reference).load()


PROJECT = {
    "lab/__init__.py": "",
    "lab/rules.py": "import os, numpy, prep\nfrom .lists import bad\ndef keep(_):\n  import limits\n  return limits.N",
    "lab/lists/bad.py": "from .. import rules\n",
    "lab/unused.py": "",
    "limits.py": "N = 1\n",
}


def fingerprint():
    return Target("clean", None, UserFunction("lab.rules:keep").inputs()).inputs_digest


def test_the_code_is_the_module_and_the_user_s_modules_that_it_imports(monkeypatch):
    write(PROJECT | {"lab/__init__.py": "import library\nraise SystemExit"})
    write({"target/library.py": "", "target/library-1.dist-info/METADATA": ""})
    monkeypatch.syspath_prepend("target")
    found = UserFunction("lab.rules:keep").inputs()
    assert {os.path.relpath(each.path) for each in found} == PROJECT.keys() - {"lab/unused.py"}
    assert {each.role for each in found} == {"code"}


def test_the_fingerprint_follows_the_code_and_not_its_place_or_time(tmp_path, monkeypatch):
    write({f"first/{name}": source for name, source in PROJECT.items()})
    monkeypatch.chdir("first")
    before = fingerprint()
    monkeypatch.chdir(shutil.copytree(tmp_path / "first", tmp_path / "second"))
    os.utime("limits.py", (1, 1))
    write({"lab/unused.py": "N = 2"})
    assert fingerprint() == before
    write({"limits.py": "N = 2\n"})
    assert fingerprint() != before


def edit_unnoticed(path, source):
    """Change a file so that Python takes its old bytecode for current."""
    py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    before = os.stat(path)
    write({path: source})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_stale_bytecode_does_not_run():
    write(PROJECT)
    edit_unnoticed("limits.py", "N = 2\n")
    stale = subprocess.run([sys.executable, "-c", "import limits; exit(limits.N)"])
    assert stale.returncode == 1 and UserFunction("lab.rules:keep").load()(None) == 2


def test_a_second_job_in_one_process_runs_the_edited_code():
    write(PROJECT)
    first = UserFunction("lab.rules:keep").load()
    assert first(None) == 1 and UserFunction("lab.rules:keep").load() is first
    edit_unnoticed("limits.py", "N = 2\n")
    assert UserFunction("lab.rules:keep").load()(None) == 2
