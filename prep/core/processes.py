"""Child processes, for work that holds the GIL and for libraries that must not share the job's process.

A child never imports the user's main script, leaves Ctrl-C to its parent, and ends with it, however that ends.
multiprocessing's children do import the script, and loky's outlive a parent that is killed.
"""

import contextlib
import functools
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from prep.core.errors import PrepError
from prep.core.memory import keep_freed_blocks, rare_collections

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

# The first path holds the parent's copy of prep, and serves only to import that.
_BOOT = """
import sys
descriptor, grace, *sys.path[:] = sys.argv[2:]
import prep
del sys.path[0]
from prep.core.processes import _run_child
_run_child(int(descriptor), float(grace))
"""
_children: "weakref.WeakSet[Child]" = weakref.WeakSet()


class ChildDied(PrepError):
    """A child process ended before it answered."""


class Child:
    """A Python process that runs `main(connection)`, and exchanges pickled messages with its parent."""

    def __init__(
        self,
        name: str,
        main: Callable[[Connection], None],
        environment: Mapping[str, str] | None = None,
        quiet: bool = False,
        grace: float = 0,
    ) -> None:
        """Start the process. `name` shows in `ps` and in errors, and `environment` is added to this process's.

        What it prints goes to stderr, or nowhere if `quiet`. It may outlive its parent by `grace` seconds, in which
        its `connection.recv()` raises EOFError.
        """
        self._name = name
        self._connection, theirs = Pipe()
        # The working folder comes last, since it may hold a `random.py` or an `mlflow/`.
        paths = sorted(map(os.path.abspath, sys.path), key=os.getcwd().__eq__)
        arguments = [f"prep-{name}", theirs.fileno(), grace, Path(__file__).parents[2], *paths]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, *map(str, arguments)],
                stdin=subprocess.PIPE,  # never written to: its end tells the child that the parent is gone
                stdout=subprocess.DEVNULL if quiet else 2,
                stderr=subprocess.STDOUT,
                bufsize=0,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **(environment or {})},
                start_new_session=True,
            )
        _children.add(self)
        self.send(main)

    def send(self, message: object) -> None:
        """Send a message. If the child has died, the next `receive` says so."""
        with contextlib.suppress(OSError):
            self._connection.send(message)

    def receive(self) -> Any:
        """Wait for a message. Raise it if it is an exception, as is the one that ends the child's `main`."""
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            self.close()
            raise ChildDied(
                f"A {self._name} process ended with status {self._process.returncode}. "
                "Run the same command to resume, with fewer workers if memory ran out."
            ) from None
        if isinstance(message, Exception):
            raise message
        return message

    def close(self) -> None:
        """End the process. Any thread may call this, also while another waits in `receive`."""
        with self._process:
            self._process.kill()


def _let_go_after_fork() -> None:
    """Close a forked process's copies of the pipes, which would hide the parent's end from its children."""
    for child in _children:
        assert child._process.stdin
        child._process.stdin.close()
        child._connection.close()


os.register_at_fork(after_in_child=_let_go_after_fork)


@rare_collections()
def _run_child(descriptor: int, grace: float) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        time.sleep(grace)
        os._exit(1)

    # Slurm signals every process of a job. The parent decides what follows.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    try:
        connection.recv()(connection)
    except Exception as error:
        with contextlib.suppress(OSError):
            connection.send(portable_error(error))
    os._exit(0)  # a library's threads can hang an ordinary exit


def portable_error(error: Exception) -> Exception:
    """Return an error, or a plainer one if it does not survive pickling. A bug keeps its traceback as a note."""
    plain, trace = isinstance(error, PrepError), "".join(traceback.format_exception(error))
    copy = PrepError(str(error)) if plain else RuntimeError(f"{type(error).__name__}: {error}")
    with contextlib.suppress(Exception):
        if str(loaded := pickle.loads(pickle.dumps(error))) == str(error):
            copy = loaded
    if not plain:
        copy.add_note(f"In a child process:\n{trace}")
    return copy


class Pool(Generic[T]):
    """Lets threads run Python code on several cores, each on its process's own copy of one object, such as a tokenizer.

    A call runs in this process if no other does. A child is started only when all others are busy.
    """

    def __init__(self, build: Callable[[], T], limit: int, in_process: bool = True) -> None:
        """`build` makes the object, once in each process. It may be a closure, or come from the user's script.

        Without `in_process`, every call runs in a child.
        """
        self._build, self._in_process = build, in_process
        self.limit = limit
        """The most children."""
        self._children: list[Child] = []
        self._idle: list[Child | None] = [None] * in_process
        self._returned = threading.Condition()

    @functools.cached_property
    def local(self) -> T:
        """This process's copy of the object."""
        return self._build()

    def call(self, function: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Return `function(the object, *args, **kwargs)`, from whichever process is free."""
        import cloudpickle

        with self._returned:
            if not self._idle and len(self._children) < self.limit:
                serve = functools.partial(_serve, cloudpickle.dumps(self._build))
                self._children.append(Child("worker", serve, {"TOKENIZERS_PARALLELISM": "false"}))
                self._idle.append(self._children[-1])
            self._returned.wait_for(lambda: self._idle)
            child = self._idle.pop()
        try:
            if child is None:
                return function(self.local, *args, **kwargs)
            child.send(cloudpickle.dumps((function, args, kwargs)))
            result: R = pickle.loads(child.receive())
            return result
        finally:
            with self._returned:
                self._idle.append(child)
                self._returned.notify()

    def close(self, keep_local: bool = False) -> None:
        """End the children, and let go of this process's object. A later call makes them anew."""
        if not keep_local:
            vars(self).pop("local", None)
        while self._children:
            self._children.pop().close()
        self._idle = [None] * self._in_process


def _serve(build: bytes, connection: Connection) -> None:
    import cloudpickle

    @functools.cache
    def built() -> object:
        made = pickle.loads(build)()
        gc.freeze()  # or every full collection would walk a tokenizer's vocabulary
        return made

    keep_freed_blocks()
    while request := connection.recv():
        try:
            function, args, kwargs = pickle.loads(request)
            connection.send(cloudpickle.dumps(function(built(), *args, **kwargs)))
        except Exception as error:
            connection.send(portable_error(error))
