"""One task's job, set to replace an older artifact again and again."""

import contextlib
import importlib
import json
import os
import shutil
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

from prep.cli.run import run_job
from prep.engine.job import Layout
from tests.faults import promises
from tests.faults.child import DONE, REFUSED, Child
from tests.faults.jobs import FAULT_JOBS, line_of, make_inputs, request
from tests.faults.promises import Folder
from tests.faults.steps import Steps


class Scene:
    def __init__(self, task, root):
        self.task, self.job, self.root = task, FAULT_JOBS[task], Path(root, task.replace(":", "_"))
        self.out, self.victim = self.root / "out", self.root / "new" / self.job.victim
        self.store = Path(root, "mlflow.db")
        self.out.mkdir(parents=True)
        (self.out / promises.USERS_FILE).write_text("mine")
        self.older, self.request, self.tracked = (
            request(f"{line_of(task, self.root / inputs, self.out)} force=true {more}")
            for inputs, more in [("old", ""), ("new", ""), ("new", f"tracking.uri=sqlite:///{self.store}")]
        )
        self._warm_up()
        self.old = Folder(self.out)
        shutil.copytree(self.out, self.root / "before")
        self.steps, self.seconds = self._rehearse()
        """The kind of each step of a clean run, and how long it takes."""
        self.new = Folder(self.out)
        assert not any(files.items() & self.old.files.items() == files.items() for files in self._made())

    def _made(self):
        return self.new.artifacts().values()

    def _warm_up(self):
        """A child makes the inputs and the old artifact. What it had to import, this process imports."""

        def work():
            for seed, name in enumerate(["old", "new"]):
                make_inputs(self.task, self.root / name, seed)
            run_job(self.older)
            (self.root / "modules").write_text("\n".join(sys.modules))

        if self.task in ("hidden_states", "evaluate", "convert:calibrated"):
            importlib.import_module("transformers.models.llama.modeling_llama")  # once, not twice
        Child(work).expect(DONE)
        with warnings.catch_warnings(action="ignore"):
            for name in (self.root / "modules").read_text().split():
                with contextlib.suppress(Exception):  # some are made at run time
                    importlib.import_module(name)

    def _rehearse(self):
        def work():
            kinds, started = [], time.monotonic()
            Steps(self.out, lambda number, kind: kinds.append(kind))
            run_job(self.request)
            (self.root / "steps").write_text(json.dumps([kinds, time.monotonic() - started]))

        Child(work).expect(DONE)
        return json.loads((self.root / "steps").read_text())

    def reset(self):
        shutil.rmtree(self.out)
        shutil.copytree(self.root / "before", self.out)

    def start(self, before=lambda steps, number, kind: None, request=None):
        def work():
            steps = Steps(self.out, lambda number, kind: before(steps, number, kind))
            run_job(request or self.request)

        return Child(work)

    def start_with(self, step, fault, request=None):
        return self.start(lambda steps, number, kind: number == step and fault(steps), request)

    def rank(self, number, world):
        return replace(self.request, job=replace(self.request.job, layout=Layout(number, world)))

    def check(self, ended=None):
        """The first three promises. Exit status 0 is a record too."""
        now = Folder(self.out)
        promises.no_file_is_wrong(now, self.old, self.new)
        promises.one_artifact_is_whole(now, self.old, self.new, self.job.additive)
        promises.the_record_is_true(now)
        if ended and ended.status == DONE:
            promises.it_equals_a_clean_run(now, self.new)

    def check_rerun(self, damaged=False):
        """The fourth. A run that finds damage halfway may ask for one more."""
        ended = self.start().expect(DONE, *[REFUSED] * damaged)
        if ended.status == REFUSED:
            assert "same command again" in ended.said, ended.said
            self.start().expect(DONE)
        promises.it_equals_a_clean_run(now := Folder(self.out), self.new)
        assert not now.has_work, f"work is left: {os.listdir(self.out / promises.WORK)}"
