"""Runs the ranks of a job on threads, so that all have joined before any begins its share."""

import threading
from concurrent.futures import ThreadPoolExecutor

from prep.engine import ranks


def at_once(monkeypatch, world_size, run_rank):
    """Return the manifests of the one rank that finishes the job."""
    joined, start = threading.Barrier(world_size, timeout=60), ranks.Team.__init__

    def wait_for_all(team, stages):
        start(team, stages)
        joined.wait()

    with monkeypatch.context() as patch, ThreadPoolExecutor(world_size) as pool:
        patch.setattr(ranks.Team, "__init__", wait_for_all)
        [made] = filter(None, pool.map(run_rank, range(world_size)))
    return made
