"""A project that an earlier release has worked in, and the checks on what today's release makes of it."""

import contextlib
import shutil

import pytest

from prep import PrepError
from prep.cli.run import run_job
from tests.faults.jobs import request
from tests.inspection.made import faults
from tests.safetensors_made import contents


def project_of(release, make_inputs, *jobs, moved=True, more=()):
    """Make the fixtures that put a copy of the project in each test's folder. Each job's `out` is out/<name>."""
    lines = [
        f"{job if isinstance(job, str) else job[0]} out=out/{n}" for each in jobs for n, job in each.items()
    ]

    @pytest.fixture(scope="module")
    def written(request, tmp_path_factory):
        earlier = request.getfixturevalue(release)
        with contextlib.chdir(home := tmp_path_factory.mktemp("written")):
            make_inputs()
            earlier.run_all([*lines, *more])
        return home.rename(f"{home}_moved") if moved else home

    @pytest.fixture(autouse=True)
    def project(written):
        shutil.copytree(written, ".", dirs_exist_ok=True)

    return written, project


def run(line):
    return run_job(request(line))


def check_rebuilt(name, line, reason):
    _check_reported(name, reason)
    result = run(f"{line} out=out/{name}")
    assert result.state == "built" and reason in result.log
    run(f"{line} out=fresh")
    assert contents(f"out/{name}") == contents("fresh")
    check_reused(name, line)


def check_refused(name, line, reason, refusal=None):
    _check_reported(name, reason)
    with pytest.raises(PrepError, match=refusal or reason):
        run(f"{line} out=out/{name}")


def check_reused(name, line):
    assert faults(f"out/{name}") == []
    assert run(f"{line} out=out/{name}").state == "reused"


def _check_reported(name, reason):
    assert any("known fault" in fault and reason in fault for fault in faults(f"out/{name}"))
