"""The faults. Each takes a scene, a step of its clean run and a seeded generator, and checks what is left."""

import contextlib
import errno
import functools
import os
import shutil
import signal
import sqlite3
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from prep.cli.run import run_job
from tests.faults import promises
from tests.faults.child import BUG, DONE, KILLED, REFUSED, STOPPED, Child, die, mount_tmpfs, obey_permissions

PAGE = 4096
DAMAGES = [
    lambda data, rng: None,
    lambda data, rng: b"",
    lambda data, rng: b"[]",
    lambda data, rng: data[: len(data) // 2],
    lambda data, rng: rng.randbytes(len(data)),
    lambda data, rng: data[: len(data) // 2] + bytes(len(data) - len(data) // 2),
]


def crash(scene, step, rng):
    scene.check(scene.start_with(step, lambda steps: die()).expect(KILLED))


def power_cut(scene, step, rng):
    scene.check(scene.start_with(step, lambda steps: (steps.lose_unsynced(), die())).expect(KILLED))


def signal_at_a_step(number, scene, step, rng):
    child = scene.start_with(step, lambda steps: os.kill(os.getpid(), number))
    scene.check(child.expect(KILLED if number == signal.SIGKILL else STOPPED))


def signal_by_the_clock(number, scene, step, rng):
    """Tries again, and sooner, when the job was over first."""
    seconds = rng.uniform(0, scene.seconds)
    while True:
        child = scene.start()
        if not child.ends_within(seconds):
            os.kill(child.pid, number)
        # Python may raise the interrupt inside a library, which turns it into an error of its own.
        scene.check(child.expect(DONE, STOPPED, REFUSED, BUG, -number))
        if child.status != DONE:
            return
        scene.reset()
        seconds *= 0.7


def no_space(scene, step, rng):
    def full(steps, number, kind):
        if number >= step and kind != "remove":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    child = scene.start(full).expect(REFUSED, DONE)
    assert child.status == DONE or "No space left" in child.said, child.said
    scene.check(child)


def full_tmpfs(scene, step, rng):
    def pages(folder):
        return sum(-(-path.stat().st_size // PAGE) for path in folder.rglob("*") if path.is_file())

    def work():
        mount_tmpfs(scene.out, size)
        shutil.copytree(scene.root / "before", scene.out, dirs_exist_ok=True)
        try:
            run_job(scene.request)
        finally:
            shutil.copytree(scene.out, scene.root / "left")

    # The new artifact needs as much again as the old one, and its work files more.
    size = PAGE * ((held := pages(scene.out)) + rng.randrange(held))
    child = Child(work).wait()
    shutil.rmtree(scene.out)
    (scene.root / "left").rename(scene.out)
    assert child.status == DONE or (child.status == REFUSED and "space" in child.said), child.said
    scene.check(child)


def read_only(scene, step, rng):
    """Either `out` alone, or its stage as well."""
    folders = rng.choice([lambda: [scene.out], lambda: [scene.out, *scene.out.rglob("*/")]])

    def lock(steps):
        obey_permissions()
        for folder in folders():
            folder.chmod(0o555)

    try:
        child = scene.start_with(step, lock).expect(REFUSED, DONE)
    finally:
        for folder in folders():
            folder.chmod(0o755)
    scene.check(child)


def input_fault(vanishes, scene, step, rng):
    """The input is then put back as it was, time and all, so nothing read meanwhile may be trusted."""
    backup = shutil.copy2(scene.victim, scene.root / "backup")

    def interfere(steps):
        if vanishes:
            return scene.victim.unlink()
        with open(scene.victim, "r+b") as file:
            return file.write((scene.root / "old" / scene.job.victim).read_bytes())

    try:
        scene.check(scene.start_with(step, interfere).expect(REFUSED, DONE))
    finally:
        os.replace(backup, scene.victim)


def _damage(path, rng):
    status = path.stat()
    if (data := rng.choice(DAMAGES)(path.read_bytes(), rng)) is None:
        return path.unlink()
    path.write_bytes(data)
    return os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 10**9))


def damaged_work(scene, step, rng):
    crash(scene, step, rng)
    _damage_work(scene, rng)


def _damage_work(scene, rng):
    work = [path for path in (scene.out / promises.WORK).rglob("*") if path.is_file() and path.stat().st_size]
    for path in rng.sample(sorted(work), min(len(work), rng.randint(1, 3))):
        _damage(path, rng)


def damaged_manifest(scene, step, rng):
    """The old artifact's, or the new one's."""
    if rng.random() < 0.5:
        scene.start().expect(DONE)
    _damage(rng.choice(sorted(scene.out.glob(f"*{promises.MANIFEST}"))), rng)


def race(scene, step, rng):
    """A rival starts while the job stands at a step. It asks for the same, or for the old artifact."""
    there, go = scene.root / "there", scene.root / "go"
    asked = rng.choice([scene.request, scene.older])
    first = scene.start_with(step, lambda steps: (there.touch(), _until(go.exists)))
    _until(lambda: there.exists() or first.ends_within(0))
    rival = scene.start(request=asked)
    rival.ends_within(rng.uniform(0, 0.3))
    go.touch()
    children = [first.wait(), rival.wait()]
    there.unlink(missing_ok=True)
    go.unlink()
    for child in children:
        assert child.status == DONE or (child.status == REFUSED and "Another prep job" in child.said), (
            child.said
        )
    winners = [child for child in children if child.status == DONE]
    assert winners, "both were refused"
    scene.check(winners[0] if asked is scene.request else None)


def ranks(scene, step, rng):
    """Three at once, each killed at a step of its own if it gets so far. Then all again, in any order."""
    team = [scene.rank(number, 3) for number in rng.sample(range(3), 3)]
    steps = [rng.randrange(8), rng.randrange(len(scene.steps)), step]
    children = [scene.start_with(at, lambda _: die(), each) for at, each in zip(steps, team, strict=True)]
    for child in [child.wait() for child in children]:
        assert child.status in (KILLED, DONE), child.said
    scene.check()
    for each in rng.sample(team, 3):
        last = scene.start(request=each).expect(DONE)
    scene.check(last)


def ranks_restarted(damages, scene, step, rng):
    """One of three dies, perhaps in a later phase. Then two or three start again at once, as after a requeue."""
    team = [scene.rank(number, 3) for number in rng.sample(range(3), 3)]
    children = [scene.start(request=each) for each in team[1:]]
    children.append(scene.start_with(rng.randrange(3 * len(scene.steps)), lambda _: die(), team[0]))
    for child in [child.wait() for child in children]:
        assert child.status in (KILLED, DONE), child.said
    scene.check()
    if damages:
        return _damage_work(scene, rng)
    world = rng.choice([2, 3])
    for child in [each.wait() for each in [scene.start(request=scene.rank(n, world)) for n in range(world)]]:
        assert child.status == DONE, child.said
    return scene.check(child)


def mlflow_dies(scene, step, rng):
    def kill_it():
        [sidecar] = psutil.Process().children()
        sidecar.kill()

    _tracked(scene, step, kill_it, DONE, "FINISHED")


def tracked_crash(scene, step, rng):
    _tracked(scene, step, die, KILLED, "KILLED")


def _tracked(scene, step, fault, exit_status, run_status):
    def statuses():
        uri = f"file:{scene.store}?mode=ro"
        with contextlib.suppress(sqlite3.Error), contextlib.closing(sqlite3.connect(uri, uri=True)) as store:
            return [row[0] for row in store.execute("select status from runs order by start_time")]
        return []

    known = len(statuses())
    child = scene.start_with(step, lambda _: (_until(lambda: statuses()[known:]), fault()), scene.tracked)
    scene.check(child.expect(exit_status))
    _until(lambda: statuses()[known:] not in ([], ["RUNNING"]))
    assert statuses()[known:] == [run_status], f"MLflow holds {statuses()[known:]}"


def _until(condition):
    deadline = time.monotonic() + 150
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


@dataclass(frozen=True)
class Kind:
    fault: Callable
    times: int | None = None
    """For each task in the long run. None is at every step that suits."""
    at: tuple = ("create", "write", "sync", "rename", "remove", "mkdir")
    damages: bool = False
    slow: bool = False
    """It waits for MLflow's import, so it is made for a few tasks alone."""
    quick: Callable | None = None
    """Stands in for it in the quick run, which must not depend on the clock."""


def _signalled(number):
    by_clock, by_step = (functools.partial(each, number) for each in (signal_by_the_clock, signal_at_a_step))
    return Kind(by_clock, 4, quick=by_step)


KINDS = {
    "crash": Kind(crash),
    "power cut": Kind(power_cut, at=("rename",)),
    "kill -9": _signalled(signal.SIGKILL),
    "SIGTERM": _signalled(signal.SIGTERM),
    "Ctrl-C": _signalled(signal.SIGINT),
    "ENOSPC": Kind(no_space, at=("write",)),
    "full tmpfs": Kind(full_tmpfs, 3),
    "read-only": Kind(read_only, 4),
    "input changes": Kind(functools.partial(input_fault, False), 6, at=("create", "write")),
    "input vanishes": Kind(functools.partial(input_fault, True), 3, at=("create", "write")),
    "damaged work": Kind(damaged_work, 8, at=("rename", "sync"), damages=True),
    "damaged manifest": Kind(damaged_manifest, 3, damages=True),
    "race": Kind(race, 4),
    "ranks": Kind(ranks, 3),
    "ranks restarted": Kind(functools.partial(ranks_restarted, False), 4),
    "ranks, damaged work": Kind(functools.partial(ranks_restarted, True), 4, damages=True),
    "MLflow dies": Kind(mlflow_dies, 1, slow=True),
    "tracked crash": Kind(tracked_crash, 1, slow=True),
}
