"""Sees every change that a process makes under one folder, just before it happens. For a forked child."""

import builtins
import io
import itertools
import os
import stat
import threading
from pathlib import Path

CALLS = {"replace": "rename", "rename": "rename", "unlink": "remove", "rmdir": "remove", "mkdir": "mkdir"}


class Steps:
    """`before(number, kind)` may die or raise. At a write, half of the bytes have gone out by then."""

    def __init__(self, folder, before):
        self._folder, self._before = str(folder), before
        self._numbers, self._lock = itertools.count(), threading.RLock()
        self._synced = {}  # by inode, the length that the disk is sure to hold
        self._open, self._fsync = io.open, os.fsync
        for name, kind in CALLS.items():
            setattr(os, name, self._watched(getattr(os, name), kind))
        builtins.open = io.open = self._opened
        os.fsync = self._sync

    def step(self, kind):
        with self._lock:
            self._before(next(self._numbers), kind)

    def lose_unsynced(self):
        """What a power cut may do: files keep their names, lengths and times, and hold zeros."""
        for path in Path(self._folder).rglob("*"):
            status = path.stat()
            if path.is_file() and (safe := self._synced.get(status.st_ino, status.st_size)) < status.st_size:
                os.truncate(path, safe)
                os.truncate(path, status.st_size)
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _ours(self, path):
        return isinstance(path, str | Path) and str(path).startswith(self._folder)

    def _watched(self, real, kind):
        def call(path, *more, **options):
            # Making a folder that is there, or removing a file that is not, changes nothing.
            if self._ours(path) and os.path.lexists(path) != (kind == "mkdir"):
                self.step(kind)
            return real(path, *more, **options)

        return call

    def _opened(self, path, mode="r", *more, **options):
        if not (self._ours(path) and set(mode) & set("wax+")):
            return self._open(path, mode, *more, **options)
        if fresh := "w" in mode or not os.path.exists(path):
            self.step("create")
        file = self._open(path, mode, *more, **options)
        if fresh:
            self._synced[os.fstat(file.fileno()).st_ino] = 0
        return _Written(file, self)

    def _sync(self, descriptor):
        """Not passed on: no process can tell, and it would be most of a fault's time."""
        self.step("sync")
        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
            self._synced[status.st_ino] = status.st_size


class _Written:
    def __init__(self, file, steps):
        self._file, self._steps = file, steps

    def write(self, data):
        self._file.write(data[: len(data) // 2])
        self._file.flush()
        self._steps.step("write")
        self._file.write(data[len(data) // 2 :])
        return len(data)

    def writelines(self, lines):
        for line in lines:
            self.write(line)

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._file.close()
