import pytest

from prep.hidden.devices import own_gpus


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
    assert own_gpus(visible, environment) == expected
