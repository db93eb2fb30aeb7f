# One rank for each task that srun starts.
rank: ${oc.env:SLURM_PROCID}
world_size: ${oc.env:SLURM_NTASKS}
