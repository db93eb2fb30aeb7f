"""The stored archives, and how to lay one out in the current folder."""

import contextlib
import json
import os
import sqlite3
import tarfile
from pathlib import Path

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
HOME = Path("/tmp/prep-fixtures")
"""Where they were made."""
INDEX, STORE = "index.json", "outputs/mlflow.db"


def unpack(archive):
    """Gives the command line of each finished and each unfinished job."""
    with tarfile.open(archive) as tar:
        for member in tar:
            Path(member.name).parent.mkdir(parents=True, exist_ok=True)
            Path(member.name).write_bytes(tar.extractfile(member).read())
    index = json.loads(Path(INDEX).read_text())
    for name, time in index["times"].items():
        os.utime(name, ns=(time, time))
    # MLflow stores absolute paths, and would write to the old place.
    with contextlib.closing(sqlite3.connect(STORE, isolation_level=None)) as store:
        for table, column in ("experiments", "artifact_location"), ("runs", "artifact_uri"):
            moved = HOME.as_uri(), Path.cwd().as_uri()
            store.execute(f"update {table} set {column} = replace({column}, ?, ?)", moved)
    return index
