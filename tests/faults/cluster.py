"""`python -m tests.faults.cluster`: faults of nodes, of the driver and of the store, in jobs on Ray and MinIO.

A relay in front of MinIO makes each fault just as a worker uploads a file, so that work is in hand.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import socket
import sys
import tempfile
import threading
import time
from hashlib import sha256
from pathlib import Path

import psutil

from tests.cluster.local import ISOLATED, STORE, LocalCluster, ended, is_isolated
from tests.faults import jobs

RELAY = "127.0.0.1:9001"
SHRUNK = (
    "from tests.faults import jobs; from prep.engine import locks; from prep.engine.cluster import dispatch, writing; "
    "jobs.shrink_units(); writing.RANGE_BYTES = writing.LARGEST_SHARD = 8 << 20; "
    "locks.EXPIRY_SECONDS = 6; dispatch.FIRST_LATE_SECONDS = 20"
)
_BUSY = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Relay:
    """Passes requests on to the store, unless `mode` is "503" or "slow"."""

    def __init__(self):
        self.mode, self.on_upload = None, lambda port: None
        self._listener = socket.create_server(("127.0.0.1", 9001))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept(), daemon=True).start()

    def _serve(self, client, address):
        host, port = STORE.split(":")
        with contextlib.suppress(OSError), client, socket.create_connection((host, int(port))) as server:
            threading.Thread(target=self._answer, args=(server, client), daemon=True).start()
            while data := client.recv(1 << 20):
                if data.startswith(b"PUT "):
                    self.on_upload(address[1])
                if self.mode and data.startswith((b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")):
                    if self.mode == "503":
                        client.sendall(_BUSY)
                        break
                    time.sleep(1.5)
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def _answer(self, server, client):
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 20):
                client.sendall(data)
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)


class FaultyCluster(LocalCluster):
    def __init__(self, **options):
        super().__init__(startup=SHRUNK, endpoint=RELAY, **options)

    def __enter__(self):
        self.relay = self.enter_context(contextlib.closing(Relay()))
        return super().__enter__()

    def node_at(self, port):
        """Name the node that has a connection from this port. None for the driver's."""
        owners = {each.pid for each in psutil.net_connections("tcp") if each.laddr.port == port}
        found = (
            name for name, node in list(self.nodes.items()) if owners & {each.pid for each in node.members()}
        )
        return next(found, None)

    @contextlib.contextmanager
    def at_upload(self, number, fault):
        """Call `fault` with the node of the workers' upload of this number, from 0. Yield the uploads' nodes."""
        seen, lock = [], threading.Lock()

        def on_upload(port):
            with lock:
                if len(seen) > number or not (node := self.node_at(port)):
                    return
                seen.append(node)
                is_due = len(seen) > number
            if is_due:
                fault(node)

        self.relay.on_upload = on_upload
        try:
            yield seen
        finally:
            self.relay.on_upload = lambda port: None


class ClusterScene:
    """A task's small job with its inputs in the store, and the files that one process makes of them."""

    def __init__(self, cluster, task):
        self.cluster, self.task, self.url = cluster, task, cluster.bucket()
        folder = Path(tempfile.mkdtemp(dir=cluster.private))
        jobs.make_inputs(task, folder / "in", 1)
        cluster.upload(folder / "in", f"{self.url}/in")
        cluster.run(jobs.line_of(task, f"{self.url}/in", folder / "out"))
        paths = [path for path in (folder / "out").rglob("*") if path.is_file()]
        self.expected = {path.relative_to(folder / "out").as_posix(): path.read_bytes() for path in paths}
        self._runs = 0

    def new_line(self):
        self._runs += 1
        self.out = f"{self.url}/out-{self._runs}"
        return f"{jobs.line_of(self.task, f'{self.url}/in', self.out)} layout=ray"

    def check(self):
        names = self.cluster.names(self.out)
        assert sorted(names) == sorted(self.expected), (
            f"stray or missing files: {set(names) ^ set(self.expected)}"
        )
        assert not self.cluster.open_uploads(self.out), "an upload was left open"
        for name in names:
            found = self.cluster.read(f"{self.out}/{name}")
            if not name.endswith(".prep.json"):
                assert found == self.expected[name], f"{name} has other bytes than one process writes"
                continue
            for entry in json.loads(found)["files"]:
                assert entry["sha256"] == sha256(self.expected[entry["path"]]).hexdigest(), (
                    f"{name} is not true"
                )


def _survives(scene, upload, fault):
    with scene.cluster.at_upload(upload, fault) as seen:
        ended(scene.cluster.start(scene.new_line()))
    return len(seen) > upload


def node_killed(scene, upload):
    try:
        return _survives(scene, upload, scene.cluster.kill)
    finally:
        scene.cluster.fill()


def node_frozen(scene, upload):
    """The node thaws after the job, and must leave nothing in the store."""
    cluster, frozen = scene.cluster, []

    def freeze(node):
        frozen.append(node)
        cluster.nodes[node].send(signal.SIGSTOP)

    try:
        return _survives(scene, upload, freeze)
    finally:
        for node in frozen:
            cluster.nodes[node].send(signal.SIGCONT)
            time.sleep(5)
            cluster.kill(node)
        cluster.fill()


def driver_killed(scene, upload):
    """The second driver has another folder, as on another machine."""
    driver = scene.cluster.start(line := scene.new_line())
    with scene.cluster.at_upload(upload, lambda node: driver.kill()) as seen:
        driver.process.communicate()
    scene.cluster.run(line)
    return len(seen) > upload


def store_down(scene, upload):
    cluster = scene.cluster
    restart = threading.Timer(4, cluster.start_store)
    try:
        return _survives(scene, upload, lambda node: (cluster.store.kill(), restart.start()))
    finally:
        if restart.ident:
            restart.join()


def _store_in_mode(mode):
    def kind(scene, upload):
        relay = scene.cluster.relay
        recovery = threading.Timer(6, setattr, [relay, "mode", None])
        try:
            return _survives(scene, upload, lambda node: (setattr(relay, "mode", mode), recovery.start()))
        finally:
            recovery.cancel()
            relay.mode = None

    return kind


KINDS = {
    "node killed": node_killed,
    "node frozen": node_frozen,
    "driver killed": driver_killed,
    "store down": store_down,
    "store slow": _store_in_mode("slow"),
    "store 503": _store_in_mode("503"),
}
"""Each runs a job with its fault at an upload, and returns whether the job had that many."""


def main():
    if not is_isolated():
        os.execvp(ISOLATED[0], [*ISOLATED, *sys.orig_argv])
    parser = argparse.ArgumentParser(prog="python -m tests.faults.cluster", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tasks", nargs="+", choices=jobs.FAULT_JOBS, default=list(jobs.FAULT_JOBS))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--times", type=int, default=1, help="faults of each kind for each task")
    asked, made, broken = parser.parse_args(), 0, 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the cluster is ended too
    jobs.shrink_units()
    with FaultyCluster() as cluster:
        for task in asked.tasks:
            scene, rng = ClusterScene(cluster, task), random.Random(f"{asked.seed} {task}")
            with cluster.at_upload(10**9, None) as uploads:
                cluster.run(scene.new_line())
            scene.check()
            for kind in (kind for kind in asked.kinds for _ in range(asked.times * bool(uploads))):
                try:
                    made += KINDS[kind](scene, upload := rng.randrange(len(uploads)))
                    scene.check()
                except AssertionError as error:
                    broken += 1
                    print(f"BROKEN {task}, {kind}, upload {upload}: {error}", flush=True)
            print(f"{task}: {len(uploads)} uploads; {made} faults so far", flush=True)
    print(f"{made} faults, {broken} broke a promise.")
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
