"""Chooses which of a machine's GPUs this rank uses."""

from collections.abc import Mapping

from prep.engine.layout import Layout, Slot

_SLURM_GPU_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_TASK")


def own_gpus(
    visible: int, environment: Mapping[str, str], layout: Layout | None = None, slot: Slot | None = None
) -> list[int]:
    """Divide the visible GPUs evenly among the processes that see them. If there are too few, share them."""
    number, count = slot or _slot(visible, environment, layout or Layout())
    each = max(1, visible // count)
    return [(number * each + offset) % visible for offset in range(each)]


def _slot(visible: int, environment: Mapping[str, str], layout: Layout) -> Slot:
    if "LOCAL_RANK" in environment:
        return Slot(int(environment["LOCAL_RANK"]), int(environment.get("LOCAL_WORLD_SIZE", visible)))
    tasks = environment.get("SLURM_STEP_TASKS_PER_NODE", "1")
    if "SLURM_LOCALID" in environment and tasks != "1":
        if visible <= int(environment.get("SLURM_GPUS_PER_TASK", "0").rpartition(":")[2]):
            return Slot(0, 1)
        # As in "4(x2),3": the largest count is safe on every node.
        most = max(int(count.partition("(")[0]) for count in tasks.split(","))
        return Slot(int(environment["SLURM_LOCALID"]), most)
    if "SLURM_ARRAY_TASK_ID" in environment and any(name in environment for name in _SLURM_GPU_VARIABLES):
        return Slot(0, 1)
    # Where the other ranks run is unknown, so assume that they are all on this machine.
    return Slot(layout.rank, layout.world_size)
