"""The package as others get it: in a new environment, run from another folder."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.faults.jobs import line_of, make_inputs

pytestmark = [pytest.mark.peer, pytest.mark.timeout(900)]


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def assert_holds_every_file(installed):
    for name in run("git", "-C", ROOT, "ls-files", "prep", "conf").splitlines():
        assert (installed / name.removeprefix("prep/")).is_file(), name


def assert_names_each_missing_extra(python):
    extras = {"stats": "crawl", "evaluate": "torch", "convert:calibrated": "torch", "hidden_states": "torch"}
    lines = {}
    for number, (job, extra) in enumerate(extras.items()):
        make_inputs(job, inputs := Path(f"in{number}").absolute(), 0)
        lines[line_of(job, inputs, f"out{number}")] = extra
    lines["task=clean dataset.path=in1/texts annotate.kind=in1/model out=annotated"] = "torch"
    lines["task=clean dataset.path=in1/texts layout=ray out=spread"] = "ray"
    for line, extra in lines.items():
        done = subprocess.run(
            [python, "-m", "prep", *line.split(), "tracking=none"], capture_output=True, text=True
        )
        assert done.returncode and f"prep[{extra}]" in done.stderr and "Traceback" not in done.stderr, (
            done.stderr
        )


def test_a_wheel_and_a_git_url_each_run_the_quickstart(tmp_path):
    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)  # the sdist, and the wheel from that
    run(sys.executable, "-m", "venv", "env")
    pip = ["env/bin/python", "-m", "pip"]
    run(*pip, "install", "--no-compile", "--constraint", ROOT / "pins.txt", *Path("dist").glob("*.whl"))
    shown = run("env/bin/prep", "experiment=quickstart", "out=wheel")
    assert "gigatoken" in shown and "Record:" in shown
    assert_holds_every_file(next(Path("env").glob("lib/*/site-packages/prep")))
    assert_names_each_missing_extra("env/bin/python")

    run(*pip, "uninstall", "--yes", "prep")
    run(*pip, "install", "--constraint", ROOT / "pins.txt", f"git+file://{ROOT}")
    run(*pip, "uninstall", "--yes", "gigatoken")
    assert "gigatoken is not installed" in run(
        "env/bin/python", "-m", "prep", "experiment=quickstart", "out=git"
    )
    assert Path("git/train.bin").read_bytes() == Path("wheel/train.bin").read_bytes()
