"""A step's `needs`: gates that stop what follows them."""

from pathlib import Path

import pytest

from prep.cli.main import main
from tests.safetensors_made import tensor, write

STEPS = """
same: {task: diff, input: [a.safetensors, b.safetensors]}
copy: {task: merge, input: a.safetensors, needs: same}
check: {task: verify, input: "${steps.copy.out}"}
apart: {task: merge, input: b.safetensors}
"""
JOB = ["task=pipeline", "steps=steps.yaml", "out=o"]


def gated(seed):
    write("a.safetensors", {"w": tensor("F32", 4, seed=0)})
    write("b.safetensors", {"w": tensor("F32", 4, seed=seed)})
    Path("steps.yaml").write_text(STEPS)


def test_a_failed_query_stops_the_steps_that_need_it_and_no_other(capsys):
    gated(seed=1)
    assert main([*JOB, "tracking=none"]) == 1
    said = capsys.readouterr().out
    assert "It needs same, which failed" in said and "It needs copy, which was skipped" in said
    assert not Path("o/copy").exists() and Path("o/apart/b.safetensors").exists()
    assert main([*JOB, "tracking=none", "steps.copy.needs=[]", "steps.apart.needs=copy,check"]) == 1
    assert Path("o/copy/a.safetensors").exists() and "skipped" not in capsys.readouterr().out


def test_a_gate_that_passes_lets_all_run():
    gated(seed=0)
    assert main([*JOB, "tracking=none"]) == 0 and Path("o/copy/a.safetensors").exists()


@pytest.mark.parametrize(
    ("needs", "said"),
    [
        ("sane", "there is none. Did you mean same"),
        ("apart", "does not come before"),
        ("copy", "does not come"),
    ],
)
def test_a_step_needs_only_earlier_ones(needs, said, capsys):
    gated(seed=0)
    assert main([*JOB, "tracking=none", f"steps.copy.needs={needs}"]) != 0
    assert said in capsys.readouterr().err and not Path("o").exists()
