"""The front end: the command line, the adapter to Hydra, and jobs, sweeps and pipelines."""
