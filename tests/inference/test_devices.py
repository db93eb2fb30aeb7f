from pathlib import Path

import pytest
import torch

from prep.engine.job import Job, Layout
from prep.inference.devices import TokenBudget, is_out_of_memory, own_gpus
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


MB = 1 << 20


class Memory:
    """A stand-in for the memory counters of torch.cuda, for GPUs that each hold 100 MB of weights."""

    def __init__(self, monkeypatch, free, cached=0):
        self.peaks = dict.fromkeys(free, 10**12)
        for name, function in {
            "mem_get_info": lambda gpu: (free[gpu], 10**12),
            "memory_allocated": lambda gpu: 100 * MB,
            "memory_reserved": lambda gpu: 100 * MB + cached,
            "max_memory_allocated": lambda gpu: self.peaks[gpu],
            "reset_peak_memory_stats": lambda gpu: self.peaks.update({gpu: 100 * MB}),
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    def run(self, budget, tokens, per_token=MB, fixed=0):
        with budget.measuring(tokens):
            for gpu, peak in self.peaks.items():
                self.peaks[gpu] = max(peak, 100 * MB + fixed + tokens * per_token)
        return budget.tokens


def test_batches_take_most_of_the_fullest_gpus_free_and_cached_memory(monkeypatch):
    memory = Memory(monkeypatch, {"cuda:0": 30_000 * MB, "cuda:1": 6000 * MB}, cached=4000 * MB)
    budget = TokenBudget(None, ["cuda:0", "cuda:1"], 1024)
    assert budget.tokens == 2048
    assert memory.run(budget, 2000, MB - 1024) == pytest.approx(7000, abs=1)


def test_a_small_first_batch_does_not_keep_batches_small(monkeypatch):
    memory, budget = Memory(monkeypatch, {"cuda:0": 10_000 * MB}), TokenBudget(None, ["cuda:0"], 1024)
    sizes = [10]
    for _ in range(5):
        sizes.append(memory.run(budget, sizes[-1], fixed=500 * MB))
    assert sizes[1] < 200 and 6000 < sizes[-1] < 7000
    assert memory.run(budget, 10, fixed=500 * MB) == sizes[-1]


@pytest.mark.parametrize(("bytes_per_token", "tokens"), [(1024, 32_768), (65_536, 8192), (1024 * MB, 1)])
def test_a_large_gpu_does_not_mean_unbounded_batches_or_pinned_memory(monkeypatch, bytes_per_token, tokens):
    memory = Memory(monkeypatch, {"cuda:0": 10**12})
    assert memory.run(TokenBudget(None, ["cuda:0"], bytes_per_token), 100) == tokens


def test_a_measurement_never_undoes_an_out_of_memory_error(monkeypatch):
    memory, budget = Memory(monkeypatch, {"cuda:0": 10**12}), TokenBudget(None, ["cuda:0"], 1024)
    budget.lower(1000)
    assert memory.run(budget, 1000) == 1000


@pytest.mark.parametrize(
    ("requested", "device", "tokens"),
    [(50_000, "cuda:0", 50_000), (None, "cpu", 2048), (None, "mps", 16_384)],
)
def test_a_given_size_and_other_devices_are_not_measured(monkeypatch, requested, device, tokens):
    assert Memory(monkeypatch, {"cuda:0": MB}).run(TokenBudget(requested, [device], 1024), 100) == tokens


def test_the_cpu_allocators_own_error_counts_as_out_of_memory():
    with pytest.raises(RuntimeError) as failure:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert is_out_of_memory(failure.value)
