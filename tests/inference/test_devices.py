from pathlib import Path

import pytest

from prep.engine.job import Job, Layout
from prep.inference.devices import own_gpus
from tests.conftest import ROOT


@pytest.mark.parametrize(
    ("visible", "environment", "expected"),
    [
        (4, {}, [0, 1, 2, 3]),
        (8, {"LOCAL_RANK": "5"}, [5]),
        (8, {"LOCAL_RANK": "5", "LOCAL_WORLD_SIZE": "8"}, [5]),
        (8, {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, [4, 5, 6, 7]),
        (2, {"LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "4"}, [1]),
        (8, {"SLURM_LOCALID": "2", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, [4, 5]),
        (1, {"SLURM_LOCALID": "3", "SLURM_STEP_TASKS_PER_NODE": "4"}, [0]),
        (2, {"SLURM_LOCALID": "3", "SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        (4, {"LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4", "SLURM_LOCALID": "0"}, [2]),
    ],
)
def test_the_ranks_of_a_node_divide_its_gpus(visible, environment, expected):
    assert own_gpus(visible, environment, Job("hidden_states", Path())) == expected


ARRAY = {"SLURM_LOCALID": "0", "SLURM_ARRAY_TASK_ID": "2"}
STEP = {"SLURM_LOCALID": "2", "SLURM_STEP_TASKS_PER_NODE": "4"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        pytest.param({}, [2], id="by hand"),
        pytest.param({"SLURM_LOCALID": "0", "SLURM_JOB_GPUS": "0,1,2,3"}, [2], id="by hand in an allocation"),
        pytest.param(ARRAY, [2], id="array without granted GPUs"),
        pytest.param(ARRAY | {"SLURM_JOB_GPUS": "4,5,6,7"}, [0, 1, 2, 3], id="array with its own GPUs"),
        pytest.param(
            ARRAY | {"SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_STEP_GPUS": "0-3"}, [0, 1, 2, 3], id="submitit"
        ),
        pytest.param(STEP | {"SLURM_GPUS_PER_TASK": "a100:1"}, [2], id="srun without binding"),
        pytest.param(
            {"SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, [0, 1, 2, 3], id="one per node"
        ),
    ],
)
def test_rank_2_of_4_shares_no_gpu_with_another(environment, expected):
    assert own_gpus(4, environment, Job("hidden_states", Path(), layout=Layout(2, 4))) == expected


# Stands in for the model: each job notes the GPUs that it would take, and waits until another runs too.
SPY = """
import os, sys, time
from pathlib import Path
import prep.cli.launch as worker
from prep.inference.devices import own_gpus
from prep.cli.run import Result

def attempt(request, recorder):
    job, visible = request.job, os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    gpus = [visible[at] for at in own_gpus(len(visible), os.environ, job)]
    Path(f"took-{'-'.join(gpus)}").mkdir(exist_ok=True)
    deadline = time.monotonic() + 30
    while len(list(Path().glob("took-*"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.02)
    return Result("dry run"), None, None

worker.attempt = attempt
"""


@pytest.mark.parametrize(
    "keys",
    [
        ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "layout.world_size=4"],
        [
            "hydra/launcher=submitit_local",
            "hydra.launcher.gpus_per_node=1",
            "-m",
            "layers=1,2",
            "out=o${layers}",
        ],
    ],
    ids=["joblib ranks", "submitit sweep"],
)
@pytest.mark.slow
def test_jobs_side_by_side_under_a_launcher_take_a_gpu_each(cli, keys):
    (spy := Path("spy").absolute()).mkdir()
    (spy / "sitecustomize.py").write_text(SPY)
    env = {"PYTHONPATH": f"{spy}:{ROOT}", "CUDA_VISIBLE_DEVICES": "5,7"}
    cli("task=hidden_states", "input=samples", *keys, env=env)
    assert {path.name for path in Path().glob("took-*")} == {"took-5", "took-7"}
