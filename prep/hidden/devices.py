"""Which of a machine's GPUs are this rank's."""

from collections.abc import Mapping


def own_gpus(visible: int, environment: Mapping[str, str]) -> list[int]:
    """The ranks of a node divide its GPUs evenly, and share them if there are too few."""
    if "LOCAL_RANK" in environment:
        rank, ranks = int(environment["LOCAL_RANK"]), int(environment.get("LOCAL_WORLD_SIZE", visible))
    elif "SLURM_LOCALID" in environment and "SLURM_GPUS_PER_TASK" not in environment:
        # As in "4(x2),3": the largest count is safe on every node.
        counts = environment.get("SLURM_STEP_TASKS_PER_NODE", "1").split(",")
        rank, ranks = int(environment["SLURM_LOCALID"]), max(int(count.partition("(")[0]) for count in counts)
    else:
        return list(range(visible))
    each = max(1, visible // ranks)
    return [(rank * each + number) % visible for number in range(each)]
