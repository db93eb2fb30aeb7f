"""`python -m tests.released.make NAME`: stores what this version writes, for later versions to open.

An archive is never made again: a release that changes a format adds one.
"""

import contextlib
import getpass
import importlib
import io
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tarfile
from pathlib import Path

from prep.cli.run import run_job
from prep.engine import stream
from tests.faults.child import DONE, KILLED, Child, die
from tests.faults.jobs import JOBS, line_of, make_inputs, request
from tests.faults.steps import Steps
from tests.released.archive import HOME, INDEX, STORE

UNFINISHED = {"checkpoints": "tokenize", "shards": "shard", "additive": "gguf_extract"}


def run(line):
    Child(lambda: run_job(request(line))).expect(DONE)


def interrupt(line, out):
    """Kills the job in a write, once it has a checkpoint of tokens, or two files."""

    def work():
        stream.CHECKPOINT_SECONDS = 0

        def before(number, kind):
            journals = b"".join(path.read_bytes().rpartition(b"\n")[0] for path in out.rglob("journal@*"))
            far = b'"engine"' in journals or journals.count(b'"kind":"file"') >= 2
            if far and kind == "write":
                die()

        Steps(out, before)
        run_job(request(line))

    Child(work).expect(KILLED)


def make_jobs():
    def inputs():
        for task in JOBS:
            make_inputs(task, f"in/{task}", 0)

    importlib.import_module("transformers.models.llama.modeling_llama")  # once for all children
    Child(inputs).expect(DONE)
    finished = {task: line_of(task, f"in/{task}", f"finished/{task}") for task in JOBS}
    for line in finished.values():
        run(line)
    unfinished = {
        name: line_of(task, f"in/{task}", f"unfinished/{name}") for name, task in UNFINISHED.items()
    }
    for name, line in unfinished.items():
        interrupt(line, HOME / "unfinished" / name)
    ranks = line_of("tokenize", "in/tokenize", "unfinished/parts") + " layout.world_size=2 layout.rank="
    run(f"{ranks}0")
    return {"finished": finished, "unfinished": unfinished | {"parts": f"{ranks}1"}}


def make_store(line):
    subprocess.run([sys.executable, "-m", "prep", *line.split()], check=True)
    with contextlib.closing(sqlite3.connect(STORE, isolation_level=None)) as store:
        store.execute("update tags set value = 'someone' where key in ('mlflow.user', 'prep.host')")
        store.execute("update runs set user_id = 'someone'")
        store.execute("vacuum")


def pack(archive, index):
    for path in Path().rglob("*.done"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "somewhere"}))
    files = sorted(path for path in Path().rglob("*") if path.is_file())
    private = [f'"{socket.gethostname()}"', f'"{getpass.getuser()}"', str(Path(__file__).parents[2])]
    for path in files:
        assert not any(word.encode() in path.read_bytes() for word in private), path
    # A tar rounds times, and prep compares them to the nanosecond.
    index["times"] = {str(path): path.stat().st_mtime_ns for path in files}
    contents = {INDEX: json.dumps(index, indent=1).encode()} | {
        str(path): path.read_bytes() for path in files
    }
    with tarfile.open(archive, "x:xz") as tar:
        for name, data in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


def main(name):
    archive = Path(__file__).with_name(f"{name}.tar.xz")
    HOME.mkdir()
    try:
        os.chdir(HOME)
        index = make_jobs()
        make_store(index["finished"]["merge"])
        pack(archive, index)
    finally:
        shutil.rmtree(HOME)


if __name__ == "__main__":
    main(*sys.argv[1:])
