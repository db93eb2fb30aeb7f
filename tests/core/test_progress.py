import logging
import os
import pty
import subprocess
import sys
import time

from prep.core import progress


def test_a_log_gets_plain_lines(monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_EVERY_SECONDS", 0.01)
    with caplog.at_level(logging.INFO), progress.Progress("Working", 4000, "tokens") as bar:
        bar.advance(1000)
        while "left" not in caplog.text:
            time.sleep(0.01)
    assert "Working: 1k of 4k tokens" in caplog.text


def test_a_terminal_gets_a_bar_with_rate_and_time_left():
    code = (
        "from prep.core.progress import Progress\nwith Progress('Working', 100) as p: p.advance(50); input()"
    )
    ours, theirs = pty.openpty()
    shown, env = b"", os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stderr=theirs, env=env
    ) as process:
        while b"left" not in shown:
            shown += os.read(ours, 4096)
        process.communicate(b"\n")
    os.close(ours), os.close(theirs)
    assert "━" in shown.decode(errors="ignore") and b"B/s" in shown
