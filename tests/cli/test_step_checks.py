"""A pipeline is refused before its first step if a later one lacks an extra."""

import sys
from pathlib import Path

import pytest

from prep.cli.main import main
from tests.safetensors_made import tensor, write

TEXT = "A line of text that is long enough."


def run_pipeline(step, *more):
    Path("steps.yaml").write_text(f"copy: {{task: merge, input: a.safetensors}}\nlater: {{{step}}}\n")
    return main(["task=pipeline", "steps=steps.yaml", "out=o", "tracking=none", *more])


@pytest.fixture(autouse=True)
def inputs(own_folder):
    write("a.safetensors", {"w": tensor("F32", 4)})
    for name, content in {
        "site/a.html": f"<p>{TEXT}</p>",
        "site/a.txt": TEXT,
        "bert/config.json": "{}",
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)


@pytest.mark.parametrize(
    ("step", "package", "extra"),
    [
        ("task: evaluate, input: '${steps.copy.out}', dataset.path: site/a.txt", "torch", "torch"),
        (
            "task: convert, input: '${steps.copy.out}', variants: w4a16, calibration: site/a.txt",
            "torch",
            "torch",
        ),
        ("task: hidden_states, input: '${steps.copy.out}'", "transformers", "torch"),
        ("task: clean, dataset.path: '${steps.copy.out}', annotate: {kind: ./bert}", "torch", "torch"),
        ("task: clean, dataset.path: ./site", "resiliparse", "crawl"),
        (
            "task: clean, sources: {new: {path: '${steps.copy.out}'}, web: {path: ./site}}",
            "resiliparse",
            "crawl",
        ),
        ("task: tokenize, dataset.path: site/a.txt, val_dataset.path: site/a.html", "fastwarc", "crawl"),
        ("task: merge, input: a.safetensors, layout: ray", "ray", "ray"),
    ],
)
def test_a_missing_extra_is_named_before_any_work(step, package, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert run_pipeline(step) != 0 and not Path("o").exists()
    assert "In step later" in (said := capsys.readouterr().err) and f"prep[{extra}]" in said


@pytest.mark.parametrize(
    "keys",
    ["dataset.path: ./site, dataset.markup: true", "dataset.path: ./site, dataset.exclude: '*.html'"],
)
def test_pages_that_are_not_parsed_need_no_extra(keys, monkeypatch):
    monkeypatch.setitem(sys.modules, "resiliparse", None)
    assert run_pipeline(f"task: clean, {keys}") == 0


def test_a_step_that_is_up_to_date_needs_no_extra(monkeypatch):
    assert run_pipeline(step := "task: clean, dataset.path: ./site") == 0
    monkeypatch.setitem(sys.modules, "resiliparse", None)
    assert run_pipeline(step) == 0 and run_pipeline(step, "force=true") != 0
