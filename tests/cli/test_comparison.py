"""The comparison that ends a sweep, and the charts of sweeps and pipelines."""

import itertools
import random
import re
from pathlib import Path

import pytest

from prep.cli.comparison import ArmComparison
from prep.cli.jobs import jobs_of
from prep.cli.overrides import rewrite
from prep.cli.presets import Presets
from prep.cli.run import Result
from prep.cli.steps_summary import flow_of, pipeline_report
from prep.cli.swept import short_names, swept_in
from prep.core.headlines import Headline, as_metrics
from prep.tasks.task import Task
from prep.tracking.charts import TALL, Curve, Flow, FlowBox, layered, traced
from prep.tracking.report import render
from tests.tracking.conftest import manifest


def finished(line, headlines=lambda job: []):
    """The jobs of a command, as if each step had ended with these figures."""
    jobs = jobs_of(rewrite(line.split(), Presets(), True), Presets(), True)
    for job in jobs:
        job.results += [Result("built", headlines=headlines(job))] * len(job.steps)
    return jobs


@pytest.mark.parametrize(
    ("swept", "known", "names"),
    [
        (["steps.clean.gopher_quality.min_words"], ["steps.clean.c4.min_words_per_line"], ["min_words"]),
        (["steps.clean.dedup"], ["steps.mix.dedup"], ["clean.dedup"]),
        (["steps.tokens.tokens"], ["steps.tokens.val_tokens"], ["tokens"]),
        (["steps.a.dataset"], ["steps.a.dataset.path", "steps.b.dataset.path"], ["a.dataset"]),
        (["dataset.path", "vars.n"], [], ["dataset.path", "n"]),
        (["sources.web.weight", "sources.code.weight"], [], ["web.weight", "code.weight"]),
    ],
)
def test_a_swept_key_has_its_shortest_clear_name(swept, known, names):
    assert list(short_names(swept, known).values()) == names


def test_no_two_swept_keys_get_one_name():
    rng = random.Random(0)
    for _ in range(500):
        keys = {".".join(rng.choices(["steps", "a", "b", "path"], k=rng.randint(1, 4))) for _ in range(5)}
        assert len(set(short_names(keys, []).values())) == len(keys)


def test_a_recorded_name_gives_its_values_back():
    assert swept_in("dataset.where=n > 1 tokens=1k") == {"dataset.where": "n > 1", "tokens": "1k"}


@pytest.mark.parametrize("width", [40, 80, 200])
def test_the_table_cuts_no_value_and_loses_no_figure(width):
    paths = [f"/a/long/folder/of/corpora/{'x' * 30}{n}{'y' * 30}" for n in (1, 2)]

    def figures(job):
        n = 1 + ("2" in job.name)
        return [Headline("same", 7), *(Headline(f"figure {at}", 1000 * at + n) for at in range(1, 9))]

    text = ArmComparison(finished(f"task=clean dataset.path={','.join(paths)}", figures)).text(width)
    for n, path in enumerate(paths, 1):
        cells = [
            cell for line in text.splitlines() if path.rpartition("/")[2] in line for cell in line.split()
        ]
        assert [cell for cell in cells if "," in cell] == [f"{at},00{n}" for at in range(1, 9)]
    assert text.endswith("The same in every finished arm: same 7.")


def test_figures_are_plotted_against_each_key_of_numbers_and_removals_share_a_scale():
    def figures(job):
        words = int(job.swept["min_words"])
        removed = [Headline("a", words, "documents", "removed"), Headline("b", 25, "documents", "removed")]
        return [Headline("kept", 1000 - words - (job.swept["dedup"] == "exact")), *removed]

    jobs = finished("task=clean dataset=x gopher_quality.min_words=100,20,50 dedup=none,exact", figures)
    sections = {each.title: each for each in ArmComparison(jobs).report("title", 1).sections}
    [(_, _, curves)] = sections["Against min_words"].plots
    assert [[point[:2] for point in each.points] for each in curves] == [
        [("20", 980 - less), ("50", 950 - less), ("100", 900 - less)] for less in (0, 1)
    ]
    assert sections["Against min_words"].coloured == {"dedup": ["none", "exact"]}
    *_, a, b = sections["removed (documents)"].columns
    assert (a.bars, b.bars) == ([1, 1, 0.2, 0.2, 0.5, 0.5], [0.25] * 6)


@pytest.mark.parametrize(
    ("numbers", "middle"), [((0, 1, 4), 0.25), ((1, 10, 100), 0.5), ((10, 20, 30), 0.5), ((1, 2, None), 0.5)]
)
def test_an_axis_is_linear_or_logarithmic_and_tells_close_figures_apart(numbers, middle):
    curve = Curve([(name, 10**9 + n, "") for n, name in enumerate("abc")])
    chart = traced([curve], dict(zip("abc", numbers, strict=True)), "")
    [(_, [(left, low, _), (x, _, _), (right, high, _)])] = chart["lines"]
    assert (x - left) / (right - left) == pytest.approx(middle, abs=0.001)
    assert (low, high) == (TALL.bottom, TALL.top)
    assert len({label for _, label in chart["y_ticks"]}) == len(chart["y_ticks"])


def test_in_any_flow_boxes_do_not_overlap_and_arrows_lead_right():
    rng = random.Random(0)
    for _ in range(100):
        boxes = [
            FlowBox("", ["a"] * rng.randint(1, 4), "step", rng.sample(range(n), rng.randint(0, min(n, 3))))
            for n in range(8)
        ]
        chart = layered(Flow("", boxes))
        assert len(chart["arrows"]) == sum(len(box.reads) for box in boxes)
        for a, b in itertools.combinations(chart["boxes"], 2):
            assert a["x"] != b["x"] or a["y"] + a["height"] < b["y"] or b["y"] + b["height"] < a["y"]
        for each in chart["boxes"]:
            assert 0 <= each["y"] <= chart["height"] - each["height"]
            assert all(chart["boxes"][at]["x"] < each["x"] for at in each["box"].reads)


def test_a_flow_has_the_inputs_the_steps_and_the_gates():
    steps = "steps.check.task=verify steps.check.input=old/data steps.clean.dataset=my/raw steps.check.needs=tokens"
    boxes = flow_of(finished(f"experiment=clean_mix {steps}")).boxes
    names = [box.lines[0] if box.kind == "input" else box.title for box in boxes]
    assert {(names[at], names[to]) for to, box in enumerate(boxes) for at in box.reads} == {
        ("my/raw", "clean"),
        ("clean", "tokens (tokenize)"),
        ("tokens (tokenize)", "mix"),
        ("old/data", "check (verify)"),
    }
    assert [names[at] for at in boxes[-1].needs] == ["tokens (tokenize)"]


def test_markup_in_a_value_or_a_figure_stays_text():
    def figures(job):
        return [Headline("<script>", len(job.name), "<script>", group) for group in ("", "<script>")]

    line = "task=pipeline steps.a.task=clean steps.a.dataset=<script>,<script>x steps.a.threshold=0.5,0.75"
    jobs = finished(line, figures)
    for report in ArmComparison(jobs).report("title", 1), pipeline_report("title", jobs[0]):
        assert set(re.findall(r"(<|&lt;)script", render(report))) == {"&lt;"}


def test_a_plugin_is_compared_by_its_first_numbers_and_its_size():
    task = Task("plugin", "", "", object, str, plan=None)
    made = manifest(stats={"lines": 3, "name": "x", "ok": True, "loss": float("nan"), "a b": 0.5, "more": 1})
    assert as_metrics(task.headlines_of([made]), "step") == {
        "step.lines": 3,
        "step.a_b": 0.5,
        "step.size_bytes": 2_000_000,
    }


def test_a_variable_does_not_take_the_name_of_a_pipelines_own_key():
    jobs = finished("task=pipeline steps.a.task=clean steps.a.dataset=x steps.a.workers=1,2 vars.steps=10,20")
    assert jobs[-1].swept == {"a.workers": "2", "vars.steps": "20"}


def test_arms_whose_values_are_masked_do_not_pass_for_one(run, rows):
    line = "-m task=clean dataset=in.jsonl vars.key=exact,none 'dedup=${vars.key}' out=out"
    run(line, status=1)
    assert "would both write" in run.err and not Path("out").exists()


def test_a_replayed_sweep_shows_the_value_that_replaces_a_swept_one(run, rows):
    run("-m task=clean dataset=in.jsonl dedup=exact,none hydra.sweep.dir=first")
    run("--config-name first/multirun.yaml dedup=none 'out=second/${hydra:job.num}'")
    assert re.findall(r"(\w+) +built +100 ", run.out) == ["none", "none"]


def test_force_does_not_let_an_arm_replace_the_step_of_another(run, rows, write):
    write(
        "steps.yaml",
        """
        a: {task: clean, dataset: in.jsonl, out: a}
        b: {task: clean, dataset: "${steps.a.out}", out: b}
        c: {task: clean, dataset: "${steps.b.out}", out: c}
        """,
    )
    run("-m task=pipeline steps=steps.yaml steps.b.dedup=none,exact force=true", status=1)
    assert "would both write" in run.err and not Path("b").exists()
