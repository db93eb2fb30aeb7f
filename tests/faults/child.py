"""Work in a forked process. The parent runs no job itself, so it has no thread pools for a fork to break."""

import ctypes
import os
import select
import signal
import tempfile
import traceback
from pathlib import Path

from prep.core.errors import PrepError

DONE, REFUSED, BUG, STOPPED, KILLED = 0, 1, 70, 130, -signal.SIGKILL
HUNG_SECONDS = 200
_NEW_USERS_AND_MOUNTS = 0x10000000 | 0x20000
_libc = ctypes.CDLL(None, use_errno=True)


class Child:
    def __init__(self, work):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._ended, alive = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            self._run(work)
        os.close(alive)

    def _run(self, work):
        status = STOPPED
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            for descriptor in 1, 2:
                os.dup2(self._log.fileno(), descriptor)
            work()
            status = DONE
        except PrepError as error:
            os.write(2, str(error).encode())
            status = REFUSED
        except Exception:
            os.write(2, traceback.format_exc().encode())
            status = BUG
        finally:
            os._exit(status)

    def ends_within(self, seconds):
        return bool(select.select([self._ended], [], [], seconds)[0])

    def wait(self):
        if hung := not self.ends_within(HUNG_SECONDS):
            os.kill(self.pid, signal.SIGKILL)
        self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        os.close(self._ended)
        with self._log:
            self._log.seek(0)
            self.said = self._log.read().decode(errors="replace")
        assert not hung, f"it hangs: {self.said}"
        return self

    def expect(self, *statuses):
        assert self.wait().status in statuses, f"exit status {self.status}: {self.said[-1500:]}"
        return self


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def obey_permissions():
    """Gives up this process's capabilities, with which root would write to a read-only folder."""
    _call(_libc.capset, (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())


def mount_tmpfs(folder, size):
    """In a namespace of this process alone, so the mount ends with it."""
    user, group = os.getuid(), os.getgid()
    _call(_libc.unshare, _NEW_USERS_AND_MOUNTS)
    for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
        Path("/proc/self", name).write_text(text)
    _call(_libc.mount, b"tmpfs", bytes(folder), b"tmpfs", 0, f"size={size}".encode())


def _call(function, *arguments):
    if function(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
