# The workers of a running Ray cluster do the job.
ray: true
address: null
