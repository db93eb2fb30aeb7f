"""What must hold after any fault. Judged from the bytes on the disk, by none of prep's own code."""

import json
from hashlib import sha256
from pathlib import Path

MANIFEST, WORK, USERS_FILE = ".prep.json", ".prep/", "notes.txt"


class Folder:
    def __init__(self, out):
        paths = (path for path in Path(out).rglob("*") if path.is_file())
        self._bytes = {path.relative_to(out).as_posix(): path.read_bytes() for path in paths}
        hashes = {name: sha256(data).hexdigest() for name, data in self._bytes.items()}
        self.staged = {hashed for name, hashed in hashes.items() if name.startswith(WORK)}
        self.has_work = Path(out, WORK).exists()
        self.files = {n: h for n, h in hashes.items() if not (n.startswith(WORK) or n.endswith(MANIFEST))}

    def artifacts(self):
        """What each manifest says that it holds."""
        manifests = {n: json.loads(data) for n, data in self._bytes.items() if n.endswith(MANIFEST)}
        return {n: {each["path"]: each["sha256"] for each in body["files"]} for n, body in manifests.items()}


def no_file_is_wrong(now, old, new):
    assert now.files.get(USERS_FILE) == old.files[USERS_FILE], "the user's own file is lost"
    strays = now.files.keys() - old.files.keys() - new.files.keys()
    assert not strays, f"stray files: {sorted(strays)}"
    for name, fresh in new.artifacts().items():
        stale = old.artifacts()[name]
        seen = {(path, now.files[path]) for path in fresh | stale if path in now.files}
        assert seen <= stale.items() or seen <= fresh.items(), f"wrong or mixed files in {name}"


def one_artifact_is_whole(now, old, new, additive):
    for name, fresh in new.artifacts().items():
        held = [now.files.get(path) == hashed or hashed in now.staged for path, hashed in fresh.items()]
        # An artifact that is published file by file replaces the old one with its first file.
        replaced = any(held) if additive else all(held)
        assert replaced or old.artifacts()[name].items() <= now.files.items(), f"neither {name} is whole"


def the_record_is_true(now):
    for name, listed in now.artifacts().items():
        assert listed.items() <= now.files.items(), f"{name} lists files that are not there"


def it_equals_a_clean_run(now, new):
    assert now.files == new.files, "the bytes are not those of a clean run"
    assert now.artifacts() == new.artifacts(), "the manifests are not those of a clean run"
