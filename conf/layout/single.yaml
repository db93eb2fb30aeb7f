# One process does the whole job.
rank: 0
world_size: 1
