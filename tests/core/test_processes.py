"""Child processes: what they run, how their errors arrive, and that they end with their parent."""

import functools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import make_dataclass
from pathlib import Path

import psutil
import pytest

from prep.api import Job, Map, Plan, Target, Unit
from prep.core.errors import InputError, PrepError
from prep.core.processes import Child, ChildDied, Pool
from prep.engine.build import produce

SCRIPT = """
import os, threading, time
from prep.core.processes import Pool

print("the script runs", flush=True)

def work(parent):
    if os.getpid() != parent:
        print(os.getpid(), flush=True)
    time.sleep(100)

pool = Pool(lambda parent=os.getpid(): parent, 1)
for _ in range(2):
    threading.Thread(target=pool.call, args=[work], daemon=True).start()
try:
    time.sleep(100)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.fixture
def busy_pool():
    """A pool of one child, whose object in this process is in use."""
    pool, entered, done = Pool(list, 1), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as threads:
        threads.submit(pool.call, lambda _: entered.set() or done.wait())
        entered.wait()
        yield pool
        done.set()
    pool.close()


def test_one_thread_starts_no_process():
    pool = Pool(os.getpid, 4)
    assert {pool.call(lambda built: (built, os.getpid())) for _ in range(3)} == {(os.getpid(), os.getpid())}


def test_a_child_builds_its_object_once_and_ends_on_close(busy_pool):
    def note(seen, item):
        print("a library's chatter")
        seen.append(item)
        return os.getpid(), seen

    (pid, _), second = busy_pool.call(note, 1), busy_pool.call(note, item=2)
    assert second == (pid, [1, 2]) and pid != os.getpid()
    busy_pool.close()
    assert not psutil.pid_exists(pid)


def test_errors_arrive_with_their_type_and_the_child_goes_on(busy_pool):
    class Odd(PrepError):
        def __init__(self, url, cause):
            super().__init__(f"{url}: {cause}")

    def fail(_, kind, *arguments):
        raise kind(*arguments)

    with pytest.raises(InputError, match=r"^bad row$"):
        busy_pool.call(fail, InputError, "bad row")
    with pytest.raises(PrepError, match=r"^here: gone$"):
        busy_pool.call(fail, Odd, "here", "gone")
    with pytest.raises(KeyError) as bug:
        busy_pool.call(fail, KeyError, "a bug")
    assert "in fail" in bug.value.__notes__[0]


def test_a_dead_child_is_an_error_each_time(busy_pool):
    for _ in range(2):
        with pytest.raises(ChildDied, match="A worker process ended with status -9"):
            busy_pool.call(lambda _: os.kill(os.getpid(), signal.SIGKILL))


def test_a_child_survives_the_signals_that_its_parent_handles(busy_pool):
    pid = busy_pool.call(lambda _: os.getpid())
    os.kill(pid, signal.SIGTERM)
    os.kill(pid, signal.SIGINT)
    assert busy_pool.call(lambda _: os.getpid()) == pid


def test_a_file_in_the_working_folder_hides_no_library(monkeypatch):
    Path("pickle.py").write_text("raise SystemExit(3)")
    monkeypatch.syspath_prepend(os.getcwd())
    child = Child("test", functools.partial(int, "not a number"))
    with pytest.raises(TypeError):  # the error of `main`, so the child did start
        child.receive()
    child.close()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_busy_child_ends_with_its_parent_and_never_runs_the_script(number):
    Path("script.py").write_text(SCRIPT)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "process_group": 0}
    with subprocess.Popen([sys.executable, "script.py"], **options) as parent:
        assert parent.stdout.readline() == "the script runs\n"
        assert int(parent.stdout.readline()) != parent.pid
        os.killpg(parent.pid, number)
        rest = parent.communicate(timeout=60)[0]  # the child holds this pipe open while it lives
    assert rest == "interrupted\n" * (number == signal.SIGINT)


def test_the_units_of_a_map_run_in_the_stages_pool_which_ends_with_it():
    def work(pid, number):
        Path(f"in-{pid}").touch()
        while len(list(Path().glob("in-*"))) < 2:
            time.sleep(0.01)
        return f"{number}"

    def run(stage, number):
        file = stage.create(f"{number}.txt")
        file.write(stage.pool(os.getpid).call(work, number).encode())
        stage.keep(file)

    units = Map(lambda: (Unit(str(number), number) for number in range(6)), run)
    target = Target("numbers", make_dataclass("Nothing", [])(), [], patterns=["*.txt"])
    produce(Job("numbers", Path("out").absolute(), workers=2), Plan([target], phases=[lambda stages: units]))
    assert [Path(f"out/{number}.txt").read_text() for number in range(6)] == list("012345")
    [child] = {int(path.name[3:]) for path in Path().glob("in-*")} - {os.getpid()}
    assert not psutil.pid_exists(child)
