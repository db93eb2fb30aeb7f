import errno
import os

import pytest

from prep.core import workfile


@pytest.mark.parametrize("writes", [1, 50])
def test_a_write_lost_in_an_early_sync_fails_the_file(tmp_path, monkeypatch, writes):
    errors = [OSError(errno.EIO, "lost")]

    def sync(descriptor):  # as on Linux, only the first sync hears of it
        if errors:
            raise errors.pop()

    monkeypatch.setattr(workfile, "_WRITEBACK", 1)
    monkeypatch.setattr(workfile, "_SYNC_AHEAD", 1)
    monkeypatch.setattr(os, "fsync", sync)
    file = workfile.WorkFile("a", tmp_path / "a")
    with pytest.raises(OSError, match="lost"):
        for _ in range(writes):
            file.write(b"data")
        file.seal()
    assert file._syncing.exception()
    file.close()
