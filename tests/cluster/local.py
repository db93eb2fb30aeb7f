"""A Ray cluster and MinIO on this machine, with nodes that cannot see the driver's folder.

A Ray head contacts outside addresses as it starts, so this runs only where loopback is the whole network.
"""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
HEAD, STORE = "127.0.0.1:6379", "127.0.0.1:9000"
LOGIN = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not-a-secret-7Hq2"}
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
"""Put before a command, it gives it a network of its own."""
# As `ray.cluster_utils` starts one. `ray start` adds no node to a cluster that is kept to loopback.
_NODE = f"""
import os, signal, ray._private.node, ray._private.parameter
options = dict(num_cpus=1, object_store_memory=200_000_000, min_worker_port=0, max_worker_port=0, node_manager_port=0)
settings = ray._private.parameter.RayParams(gcs_address="{HEAD}", include_log_monitor=False, **options)
settings.dashboard_agent_listen_port = None
settings.raylet_socket_name, settings.plasma_store_socket_name = (os.environ["TMPDIR"] + f"/{{n}}" for n in "ab")
node = ray._private.node.Node(settings, head=False)
print("runtime started")
signal.pause()
"""


def is_isolated():
    return [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return found


class Tree:
    """A process that we have started, with all that it starts."""

    def __init__(self, command, **options):
        self.process = subprocess.Popen(list(map(str, command)), **options)
        self._known = {psutil.Process(self.process.pid)}

    def members(self):
        for each in list(self._known):
            with contextlib.suppress(psutil.Error):
                self._known.update(each.children(recursive=True))
        self._known = {each for each in self._known if each.is_running()}
        return list(self._known)

    def send(self, number):
        for each in self.members():
            with contextlib.suppress(psutil.Error):
                each.send_signal(number)

    def kill(self):
        self.send(signal.SIGSTOP)  # or one of them would replace another
        self.send(signal.SIGKILL)
        self.process.wait()

    def cpu_seconds(self):
        return sum(map(self.own_seconds, self.members()))

    @staticmethod
    def own_seconds(process):
        with contextlib.suppress(psutil.Error):
            return sum(process.cpu_times()[:2])
        return 0


class LocalCluster(contextlib.ExitStack):
    """`private` is the driver's folder, and `shared` one that every node sees."""

    def __init__(self, nodes=2, startup=None, endpoint=STORE, job_server=False):
        """Every driver and worker first runs the code `startup`, and reaches the store at `endpoint`."""
        super().__init__()
        self._count, self._startup, self._endpoint = nodes, startup, endpoint
        self.nodes, self._started, self._has_job_server = {}, 0, job_server

    def __enter__(self):
        assert is_isolated(), "Run this with `make ray`: it needs a network namespace that has only loopback."
        with contextlib.ExitStack() as on_error:
            on_error.push(self)
            self._start()
            on_error.pop_all()
        return self

    def _start(self):
        import boto3

        self.folder = Path(
            self.enter_context(tempfile.TemporaryDirectory(prefix="ray"))
        )  # sockets need short paths
        self.private, self.shared, site = (self.folder / name for name in ("private", "shared", "site"))
        for each in self.private, self.shared, site:
            each.mkdir()
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        if self._startup:
            is_ours = (
                "any(each.endswith(('prep', 'default_worker.py', 'script.py')) for each in sys.orig_argv[:3])"
            )
            (site / "sitecustomize.py").write_text(f"import sys\nif {is_ours}:\n    {self._startup}\n")
        home = Path.home()
        self.environment = os.environ | LOGIN
        self.environment |= {
            "HOME": str(self.folder),
            "HF_HOME": os.environ.get("HF_HOME", str(home / ".cache/huggingface")),
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": os.pathsep.join(
                [str(site), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
            ),
            "AWS_ENDPOINT_URL": f"http://{self._endpoint}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_TMPDIR": str(self.folder),
            "RAY_health_check_period_ms": "500",  # so that a killed node is missed in seconds
            "RAY_worker_niceness": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": uuid.uuid4().hex,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        self.start_store()
        login = {name.lower(): value for name, value in LOGIN.items()}
        self.s3 = boto3.client("s3", "us-east-1", endpoint_url=f"http://{STORE}", **login)
        options = ["--head", "--block", "--num-cpus=0", "--object-store-memory=200000000"]
        options += [f"--include-dashboard={self._has_job_server}"]
        self.head = self._ray("head", Path(sys.executable).with_name("ray"), "start", *options)
        wait_until(lambda: self._has_started("head", self.head))
        self.fill()

    def start_store(self):
        keys = dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), LOGIN.values(), strict=True))
        options = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_PROMETHEUS_AUTH_TYPE": "public"}
        command = [
            ROOT / ".peers-minio/bin/minio",
            "server",
            "--quiet",
            "--address",
            STORE,
            self.folder / "minio",
        ]
        environment = keys | options | {"HOME": str(self.folder), "PATH": os.defpath}
        self.store = Tree(command, env=environment, stdout=subprocess.DEVNULL)
        self.callback(self.store.kill)
        wait_until(lambda: _get("/minio/health/cluster") is not None)

    def fill(self):
        """Start nodes until there are enough."""
        new = []
        while len(self.nodes) < self._count:
            self._started += 1
            name = f"node-{self._started}"
            # Each node unpacks a submitted job's folder for itself.
            folders = self.private, self.folder / "ray/session_latest/runtime_resources"
            mounts = " && ".join(f"mount -t tmpfs none {shlex.quote(str(each))}" for each in folders)
            hidden = f'hostname {name} && {mounts} && exec "$@"'
            own = ["unshare", "--mount", "--uts", "sh", "-c", hidden, "-"]
            self.nodes[name] = self._ray(name, *own, sys.executable, "-c", _NODE)
            new.append(name)
        wait_until(lambda: all(self._has_started(name, self.nodes[name]) for name in new))

    def _has_started(self, name, node):
        log = (self.folder / f"{name}.log").read_text()
        assert node.process.poll() is None, log
        return "runtime started" in log

    def kill(self, name):
        self.nodes.pop(name).kill()

    def _ray(self, name, *command):
        (scratch := self.folder / f"{name}-tmp").mkdir()
        with open(self.folder / f"{name}.log", "w") as log:
            environment = self.environment | {"TMPDIR": str(scratch), "PYTHONUNBUFFERED": "1"}
            node = Tree(command, env=environment, cwd=self.folder, stdout=log, stderr=log)
        self.callback(node.kill)
        return node

    def bucket(self):
        self.s3.create_bucket(Bucket=(name := uuid.uuid4().hex))
        return f"s3://{name}"

    def upload(self, folder, url):
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        for path in (each for each in Path(folder).rglob("*") if each.is_file()):
            self.s3.upload_file(str(path), bucket, f"{prefix}/{path.relative_to(folder)}")

    def names(self, url):
        """Return the sizes of the objects below a URL, by their names."""
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{prefix}/")
        found = (each for page in pages for each in page.get("Contents", ()))
        return {each["Key"].removeprefix(f"{prefix}/"): each["Size"] for each in found}

    def size(self, url):
        return sum(self.names(url).values())

    def read(self, url):
        bucket, _, key = url.removeprefix("s3://").partition("/")
        return self.s3.get_object(Bucket=bucket, Key=key)["Body"].read()

    def open_uploads(self, url):
        return [
            each["Key"]
            for each in self.s3.list_multipart_uploads(Bucket=url.split("/")[2]).get("Uploads", ())
        ]

    def requests(self):
        """Count all that the store has answered."""
        counts = re.findall(
            r"(?m)^minio_api_requests_total\{.*\} (\S+)", _get("/minio/metrics/v3/api/requests")
        )
        return int(sum(map(float, counts)))

    def start(self, line, cwd=None, **environment):
        """Start the command line, by default in a new folder, as on another machine."""
        cwd = cwd or tempfile.mkdtemp(dir=self.private)
        words = [*shlex.split(line), *([] if "tracking" in line else ["tracking=none"])]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": cwd}
        driver = Tree([sys.executable, "-m", "prep", *words], env=self.environment | environment, **options)
        self.callback(driver.kill)
        return driver

    def run(self, line, status=0, **options):
        return ended(self.start(line, **options), status)


def ended(driver, status=0):
    """Wait for a driver, check its exit status, and return what it printed."""
    printed = driver.process.communicate(timeout=600)[0]
    assert driver.process.returncode == status, printed
    return printed


def _get(path):
    with contextlib.suppress(OSError):
        return urllib.request.urlopen(f"http://{STORE}{path}").read().decode()
    return None
