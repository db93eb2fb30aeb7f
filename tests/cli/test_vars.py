"""`vars.NAME`: the user's own variables."""

import pytest

from prep.cli.main import main
from prep.core.settings import table_of, text
from tests.corpora import expected, texts, write_jsonl, written

JOB = ["task=tokenize", "dataset=in.jsonl", "tracking=none"]


def test_one_swept_variable_drives_several_keys():
    write_jsonl("in.jsonl", rows := texts(100))
    assert main(["-m", *JOB, "vars.size=100,1k", "tokens=${vars.size}", "out=v_${vars.size}"]) == 0
    assert [written("v_100"), written("v_1k")] == [expected(rows, tokens=n) for n in (100, 1000)]


def test_a_variable_is_no_part_of_the_fingerprint(capsys):
    write_jsonl("in.jsonl", texts(100))
    assert main([*JOB, "vars.note=a"]) == main([*JOB, "vars.other.note=b"]) == 0
    assert "up to date" in capsys.readouterr().out


@pytest.mark.parametrize("typed, message", [("vars=1", "add .NAME"), ("var.size=1", "has no key var.size")])
def test_any_other_unknown_key_is_an_error(typed, message, capsys):
    assert main([*JOB, typed]) == 2
    assert message in capsys.readouterr().err


def test_a_table_has_dotted_names_and_no_nulls():
    assert table_of(text)({"a": {"b": 1, "c": None}, "d": True}) == {"a.b": "1", "d": "true"}
