"""Locks that end with their holder: file locks on one file system, and a lease between machines."""

import contextlib
import errno
import functools
import itertools
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from prep.core.errors import ConflictError, OutputError, PrepError
from prep.core.signals import deferred
from prep.engine.manifest import WORK
from prep.stores.store import Store

log = logging.getLogger(__name__)

SUFFIX = ".lock"
_NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP}
RENEWAL_SECONDS = 2.0
EXPIRY_SECONDS = 12.0
_LEASES = f"{WORK}/.lease/"
"""Each taker of an expired lease creates the next number here, so that only one of them succeeds."""


class Lock:
    """An exclusive lock whose file is deleted on release, so that a finished run leaves nothing behind."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._held: contextlib.ExitStack | None = None

    def acquire(self) -> bool:
        """Take the lock if nobody holds it, and return whether that succeeded."""
        import filelock

        kind: type[filelock.BaseFileLock] = filelock.FileLock
        for tries_left in itertools.count(100, -1):
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                if os.name != "nt" and not _has_flock(self.path.parent):
                    kind = filelock.SoftFileLock
                lock = kind(self.path, thread_local=False)
                lock.acquire(blocking=False)
            except filelock.Timeout:
                return False
            except (FileNotFoundError, FileExistsError):
                if tries_left:
                    continue  # a run that was leaving removed the empty folder under us
                raise
            self._held = contextlib.ExitStack()
            self._held.callback(lock.release)
            if kind is not filelock.SoftFileLock and os.name != "nt":
                # filelock notices a file that was unlinked between its open and its flock.
                self._held.callback(self.path.unlink, missing_ok=True)
            break
        return True

    def release(self) -> None:
        if self._held:
            self._held.close()
            self._held = None


@contextlib.contextmanager
def waiting_for(path: Path) -> Iterator[None]:
    """Wait for a lock that others hold only briefly, and hold it for the block."""
    lock, started, told = Lock(path), time.monotonic(), False
    while True:
        # An interrupt between taking the lock and guarding it would leave the clean-up waiting for ever.
        with deferred():
            if lock.acquire():
                try:
                    yield
                finally:
                    lock.release()
                return
        if not told and time.monotonic() - started > 10:
            log.info("Waiting for the process that holds %s.", path)
            told = True
        time.sleep(0.02)


@contextlib.contextmanager
def folder_lock(out: Path) -> Iterator[None]:
    """Lock all of `out` briefly, to join a job, to leave it or to commit."""
    try:
        with waiting_for(out / WORK / f"gate{SUFFIX}"):
            yield
    finally:
        with contextlib.suppress(OSError):
            (out / WORK).rmdir()


def held_locks(folder: Path) -> list[str]:
    """List the locks in a folder that live processes hold, and delete the others."""
    held = []
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        probe = Lock(path)
        if not probe.acquire():
            held.append(path.name.removesuffix(SUFFIX))
        probe.release()
    return held


def is_flocked(lock: Path) -> bool:
    """Tell whether a process holds a lock, without creating or deleting its file."""
    import fcntl

    try:
        with open(lock, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _has_flock(folder: Path) -> bool:
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _NO_FLOCK:
            _warn_of_lock_files()
            return False
    finally:
        os.close(descriptor)
    return True


@functools.cache
def _warn_of_lock_files() -> None:
    log.warning(
        "This file system has no flock, so lock files stand in. "
        "After a crash on another machine, delete its *.lock files under out/.prep."
    )


class Lease:
    """Keeps the jobs of two machines from writing to one URL at the same time.

    It is an object that a conditional write creates and its holder keeps rewriting. It belongs to a staging
    folder, whose own locks order the processes that share it.
    """

    def __init__(self, store: Store, staging: Path) -> None:
        self._store, self._token = store, staging / WORK / "lease"
        self._renewing = threading.Lock()
        self._held = False
        self._name, self._owner, self._content = "", b"", b""
        self._looked = self._renewed = 0.0

    @contextlib.contextmanager
    def held(self) -> Iterator[bool]:
        """Hold the lease, and yield whether another machine may have written since this one last did.

        Enter and leave under the folder lock.
        """
        if self._held:
            yield False
            return
        is_new, stop = self._take(), threading.Event()
        sharing = Lock(self._token.with_name(f"lease-{uuid.uuid4().hex}{SUFFIX}"))
        self._held = sharing.acquire()
        threading.Thread(target=self._keep_renewing, args=[stop], daemon=True).start()
        try:
            yield is_new
        finally:
            stop.set()
            sharing.release()
            self._held, self._renewed = False, 0
            self._release()

    def check(self) -> None:
        """Raise if the lease was lost, as after this process was suspended. Call it before each write."""
        if not 0 <= time.time() - self._renewed < EXPIRY_SECONDS / 2:
            with self._renewing:
                self._renew()

    def _take(self) -> bool:
        if not self._token.exists():
            self._token.write_text(uuid.uuid4().hex)
        # A copy of the staging folder has the token too, but in another inode.
        self._owner = f"{self._token.read_text()}-{self._token.stat().st_ino} ".encode()
        self._name, found = self._newest()
        if is_new := not found.startswith(self._owner):
            if self._name:
                self._name, found = self._once_expired(self._name, found)
            expired, before = self._name, self._store.files(_LEASES).keys()
            self._name = f"{_LEASES}{int(expired.removeprefix(_LEASES) or 0) + 1:08}"
            if max(before, default="") != expired or not self._store.create(self._name, self._owner):
                raise self._conflict()
            overtaken = self._store.files(_LEASES).keys() - before != {self._name}
            if overtaken or (expired and self._store.read_if_present(expired) not in (None, found)):
                self._store.delete(self._name)
                raise self._conflict()
        self._content = b""
        self._renew()
        return is_new

    def _once_expired(self, name: str, content: bytes) -> tuple[str, bytes]:
        """Watch another machine's lease until it expires or is released. Raise if it is renewed."""
        log.info("Checking whether the last job on %s is still running.", self._store)
        deadline, now = time.monotonic() + EXPIRY_SECONDS, (name, content)
        while now == (name, content) and time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 4)
            now = self._newest()
        if now not in ((name, content), ("", b"")):
            raise self._conflict()
        return now

    def _keep_renewing(self, stop: threading.Event) -> None:
        while not stop.wait(RENEWAL_SECONDS):
            with self._renewing, contextlib.suppress(PrepError, OSError):  # `check` raises it in the job
                if not stop.is_set():
                    self._renew()

    def _renew(self) -> None:
        now, (name, content) = time.time(), self._newest()
        if name != self._name or not content.startswith(self._owner):
            self._renewed = 0
            raise self._conflict()
        if self._content and content != self._content and now - self._looked < 1.5 * RENEWAL_SECONDS:
            self._renewed = self._looked  # by another rank; some stores allow one write a second to an object
        else:
            self._store.write(name, content := self._owner + uuid.uuid4().hex.encode())
            self._renewed = now
        self._content, self._looked = content, now

    def _release(self) -> None:
        """Delete the lease, unless another process still uses it. If the store fails, it expires instead."""
        if self._store.has_failed or any(
            name.startswith("lease-") for name in held_locks(self._token.parent)
        ):
            return
        if self._renewing.acquire(timeout=RENEWAL_SECONDS):
            with contextlib.suppress(OutputError, OSError):
                if self._newest()[1].startswith(self._owner):
                    for name in sorted(self._store.files(_LEASES)):
                        self._store.delete(name)
                    self._store.remove_empty_folders(_LEASES, WORK)
                self._token.unlink(missing_ok=True)
            self._renewing.release()

    def _newest(self) -> tuple[str, bytes]:
        name = max(self._store.files(_LEASES), default="")
        content = self._store.read_if_present(name) if name else None
        return ("", b"") if content is None else (name, content)

    def _conflict(self) -> ConflictError:
        return ConflictError(
            f"Another prep job is writing to {self._store}, from another machine or staging folder.\n"
            "Wait for it to end, or choose another out."
        )
