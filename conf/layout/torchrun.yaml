# One rank for each process that torchrun starts.
rank: ${oc.env:RANK}
world_size: ${oc.env:WORLD_SIZE}
