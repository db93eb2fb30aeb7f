"""All calls to Ray: joining a cluster, checking its nodes, and starting tasks. prep never starts a cluster."""

import contextlib
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from prep.core.errors import SettingsError, missing_extra, one_line
from prep.core.quantities import show_size
from prep.core.secrets import redact
from prep.engine.cluster import requirements
from prep.engine.cluster.dispatch import Cancel
from prep.engine.cluster.worker import ClusterError, TaskCall, TaskReply, run_task
from prep.engine.phases import Resources

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 5.0
_CHECK_SECONDS = 20.0
_RELIST_SECONDS = 5.0
_RETRIES = 10
"""How often Ray runs a task again after its node or its process has died."""
_first: dict[str, Any] = {}
"""What a process stays bound to: the driver to an `address`, and a worker to its `gpus`."""


def join(address: str | None) -> Any:
    """Connect to a running cluster, unless the user's program has, and return the `ray` module."""
    # Ray would try for many minutes to reach a cluster that has ended and left its address behind.
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "2")
    try:
        import ray
    except ImportError:
        raise missing_extra("layout=ray", "Ray", "ray") from None
    if ray.is_initialized():
        if address not in (
            None,
            "auto",
            _first.get("address"),
            joined := ray.get_runtime_context().gcs_address,
        ):
            raise SettingsError(
                f"This process has joined the Ray cluster at {joined}, and cannot join another."
            )
        return ray
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    advice = "Start one with `ray start --head`, or name one with layout.address=HOST:PORT."
    if address != "auto":
        _check_address(address, advice)
    is_main = threading.current_thread() is threading.main_thread()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ClusterError(f"Cannot join a Ray cluster: {one_line(error)}\n{advice}") from None
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's handler would skip the record
    _first["address"] = address
    return ray


def _check_address(address: str, advice: str) -> None:
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal()):  # for `local`, Ray would start a cluster
        raise SettingsError(
            f"The Ray address {redact(address)} is not the HOST:PORT of a cluster's head.\n"
            "From a machine outside the cluster, run prep with `ray job submit`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise ClusterError(f"No Ray cluster answers at {address}: {one_line(error)}.\n{advice}") from None


class RayNodes:
    """The `Nodes` of a Ray cluster, for one job."""

    def __init__(self, address: str | None, job: str) -> None:
        self._ray, self._job = join(address), job
        self._function = self._ray.remote(max_retries=_RETRIES, max_calls=0)(_run)
        self._listed, self._nodes = 0.0, dict[str, dict[str, Any]]()
        self._needs: dict[str, int] = {}
        self._task: Any = None
        self._sent, self._context = list[Any](), list[Any]()
        self._has_warned = False
        self.hosts: dict[str, str] = {}

    def check(self, needed: requirements.Requirements) -> None:
        """Raise if a node cannot do this job. One that does not answer in time checks itself later."""
        ray = self._ray
        ray.cloudpickle.register_pickle_by_value(requirements)
        try:
            check, sent = ray.remote(num_cpus=0)(requirements.problem_here), ray.put(needed)
            names = [name for name, node in self._alive().items() if node.get("CPU")]
            asked = [check.options(scheduling_strategy=_on(name, soft=False)).remote(sent) for name in names]
        finally:
            ray.cloudpickle.unregister_pickle_by_value(requirements)
        answered, silent = (
            ray.wait(asked, num_returns=len(asked), timeout=_CHECK_SECONDS) if asked else ((), ())
        )
        for each in silent:
            ray.cancel(each)
        for each in answered:
            with contextlib.suppress(ray.exceptions.RayError):
                if problem := ray.get(each):
                    raise ClusterError(problem)

    def begin_phase(self, needs: Resources, context: Sequence[bytes]) -> None:
        """`context` is as for `run_task`. It only grows, and each item goes to a node once."""
        import numpy as np

        nodes = [node for node in self._alive().values() if node.get("CPU")]
        largest = int(max((node.get("memory", 0) for node in nodes), default=needs.memory))
        gpus = needs.gpus if any(node.get("GPU") for node in nodes) else 0
        self._needs = {"CPU": needs.cpus, "memory": min(needs.memory, largest), "GPU": gpus}
        self._task = self._function.options(num_cpus=needs.cpus, memory=self._needs["memory"], num_gpus=gpus)
        # A task is given arrays without a copy, so that it pays nothing for what its worker has already read.
        self._sent += [
            each and self._ray.put(np.frombuffer(each, np.uint8)) for each in context[len(self._sent) :]
        ]
        self._context = self._sent[: len(context)]

    def slots(self) -> int:
        if not (count := sum(map(self._slots_of, self._alive().values()))) and not self._has_warned:
            self._has_warned, needs = True, self._needs
            log.warning(
                "Waiting for a Ray node with %s CPU(s), %s GPU(s) and %s of memory.",
                *(needs["CPU"], needs["GPU"], show_size(needs["memory"])),
            )
        return count

    def names(self) -> list[str]:
        return [name for name, node in self._alive().items() if self._slots_of(node)]

    def submit(self, work: TaskCall, node: str | None, on_end: Callable[[TaskReply], None]) -> Cancel:
        def ended(future: Future[TaskReply]) -> None:
            if error := future.exception():
                cause = redact(one_line(getattr(error, "cause", None) or error))
                lost = ClusterError(
                    f"Ray could not run a unit: {cause}\nRun the same command again to resume."
                )
            on_end(TaskReply(error=lost) if error else future.result())

        needs = {
            "num_cpus": self._needs["CPU"],
            "memory": self._needs["memory"],
            "num_gpus": self._needs["GPU"],
        }
        task = (
            self._function.options(**needs, scheduling_strategy=_on(node, soft=True)) if node else self._task
        )
        reference = task.remote(self._job, work, *self._context)
        reference.future().add_done_callback(ended)
        return lambda: self._ray.cancel(reference)

    def _slots_of(self, node: dict[str, Any]) -> int:
        return int(min(node.get(name, 0) // need for name, need in self._needs.items() if need))

    def _alive(self) -> dict[str, dict[str, Any]]:
        if time.monotonic() - self._listed > _RELIST_SECONDS or not self._listed:
            nodes = [node for node in self._ray.nodes() if node["Alive"]]
            self._listed, self._nodes = (
                time.monotonic(),
                {node["NodeID"]: node["Resources"] for node in nodes},
            )
            self.hosts |= {node["NodeID"]: node["NodeManagerHostname"] for node in nodes}
        return self._nodes


def _on(node: str, soft: bool) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node, soft)


def _run(job: str, work: TaskCall, *context: Any) -> TaskReply:
    import ray

    # Ray may give a process another GPU than the one that CUDA has bound it to. It then retries in a new one.
    if (gpus := ray.get_gpu_ids()) and _first.setdefault("gpus", gpus) != gpus:
        os._exit(1)
    return run_task(ray.get_runtime_context().get_node_id(), job, context, work)
