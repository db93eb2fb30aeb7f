# One rank for each job of a Slurm array, which must count from 0 without gaps.
rank: ${oc.env:SLURM_ARRAY_TASK_ID}
world_size: ${oc.env:SLURM_ARRAY_TASK_COUNT}
