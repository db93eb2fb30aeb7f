"""A private one-node Slurm. It lives in namespaces of its own, where loopback is the only network."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

PATIENCE = 240
# The PID namespace takes every daemon and job with it when its first process ends.
UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
# Every port is free in a new network namespace.
CONF = """
ClusterName=prep
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
MessageTimeout=60
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=localhost Default=YES State=UP
"""
# It ends when its stdin closes, so even a killed pytest leaves nothing running.
BOOT = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, getaddrinfo finds no IPv4
hostname localhost
munged --foreground --socket="$PWD/munge.socket" --key-file="$PWD/munge.key" \
    --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed" &
until [ -S munge.socket ]; do kill -0 $!; sleep 0.1; done
slurmctld -D &
slurmd -D &
touch booted
read -r _
"""


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.2)
    return found


class Slurm:
    def __init__(self, home, pid):
        self.home, self._enter = home, ["nsenter", f"--target={pid}", "--net", "--uts"]
        self._started = []

    def start(self, *command, env=None):
        """Runs a command on the login node, which is offline like the rest."""
        process = subprocess.Popen(
            [*self._enter, *map(str, command)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=_environment(self.home) | {"HF_HUB_OFFLINE": "1"} | (env or {}),
        )
        self._started.append(process)
        return process

    def wait(self, process, status=0):
        said, _ = process.communicate(timeout=PATIENCE)
        assert status in (None, process.returncode), said
        return said

    def __call__(self, *command, status=0, env=None):
        return self.wait(self.start(*command, env=env), status)

    def queue(self):
        rows = self("squeue", "--noheader", "--array", "--format=%i %T").splitlines()
        return dict(row.split() for row in rows)

    def hurry(self, job):
        """Slurm holds a requeued job back for two minutes."""
        until(lambda: self.queue().get(job) == "PENDING", f"job {job} to be requeued")
        time.sleep(2)  # the node refuses a credential from the second in which it revoked the last
        self("scontrol", "update", f"JobId={job}", "StartTime=now")

    def clear(self):
        for process in self._started:
            if process.returncode is None:
                process.kill()
                process.communicate(timeout=PATIENCE)
        self._started.clear()
        self("scancel", "--partition=main")
        until(lambda: not self.queue(), "the queue to empty")


def _environment(home):
    """Without the variables of any real cluster that the tests run on."""
    theirs = ("SLURM", "SBATCH", "SRUN", "SQUEUE", "SCANCEL", "SINFO")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    return kept | {"SLURM_CONF": str(home / "slurm.conf"), "PATH": f"{kept['PATH']}:/usr/sbin"}


@contextlib.contextmanager
def private_slurm():
    # Not under pytest's folder: a socket's path is short, and munge wants it open to all.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:
        home = Path(folder)
        env = _environment(home)
        if lacking := [
            name for name in ("slurmd", "munged", "ip") if not shutil.which(name, path=env["PATH"])
        ]:
            pytest.skip(f"No {lacking[0]}: install Debian's slurm-wlm, munge and iproute2.")
        if subprocess.run([*UNSHARE, "true"], timeout=PATIENCE).returncode:
            pytest.skip("A private Slurm needs root, with the right to make namespaces.")
        home.chmod(0o755)
        (home / "slurm.conf").write_text(CONF.format(home=home))
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        for name in "state", "spool":
            (home / name).mkdir()
        with open(home / "log", "w") as log:
            node = subprocess.Popen(
                [*UNSHARE, "sh", "-c", BOOT], cwd=home, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log
            )
        try:
            until(lambda: (home / "booted").exists() or node.poll() is not None, "munge")
            assert node.poll() is None, (home / "log").read_text()
            slurm = Slurm(home, node.pid)
            until(lambda: slurm("sinfo", "-h", "-o", "%T", status=None).strip() == "idle", "the node")
            yield slurm
        finally:
            print((home / "log").read_text()[-4000:])
            node.communicate(timeout=PATIENCE)


@pytest.fixture(scope="module")
def cluster():
    with private_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.clear()
