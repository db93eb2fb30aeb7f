"""Tasks that are not part of prep: loads them, names their mistakes, and lists a folder for them."""

import contextlib
import fnmatch
import json
import os
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from prep.core.errors import InputError, InputUnavailable, PrepError, SettingsError, not_found
from prep.core.settings import Key
from prep.core.untrusted import natural_key, printable, some
from prep.core.user_code import describe_error, import_attribute
from prep.engine.job import Job, Target
from prep.engine.manifest import SUFFIX, FileEntry
from prep.engine.phases import (
    Feed,
    Fold,
    Map,
    OrderedUnit,
    Outcome,
    Phase,
    Plan,
    Position,
    Unit,
    collect_units,
)
from prep.engine.stage import Stage
from prep.stores.files import Input, refuse_url
from prep.tasks.task import Command, Query, Task

_NAME = re.compile(r"[A-Za-z_][\w-]*", re.ASCII)
RESERVED_KEYS = {
    *("out", "staging", "force", "dry_run", "workers", "vars", "plugins", "layout", "tracking"),
    *("task", "experiment", "hydra", "defaults", "listed"),
}
"""The keys of every task, and the names that composing a config takes."""


def load(reference: str, title: str, name: str | None = None) -> Command[Any]:
    """Import `package.module:TASK` and check it. `title` is its name in errors, and `name` replaces its own."""
    module, _, attribute = reference.partition(":")
    try:
        task = import_attribute(module, attribute or "TASK")
    except (Exception, SystemExit) as error:
        raise SettingsError(f"{title} cannot be loaded: {describe_error(error)}") from error
    if not isinstance(task, Task | Query):
        raise SettingsError(f"{title} cannot be used: {reference} is not a prep.api.Task.")
    named: Command[Any] = replace(task, name=name or task.name)
    if fault := next(_faults(named), None):
        raise SettingsError(f"{title} cannot be used: {fault}.")
    return checked(named) if isinstance(named, Task) else named


def _faults(task: Command[Any]) -> Iterator[str]:
    if not _NAME.fullmatch(str(task.name)):
        yield f"its name {task.name!r} must be of letters, digits, _ and -"
    yield from _settings_faults(task.settings)
    for name in sorted(RESERVED_KEYS.intersection(each.name for each in fields(task.settings))):
        yield f"prep itself uses the key {name}, so its settings need another name for it"


def _settings_faults(settings_type: Any) -> Iterator[str]:
    if not (isinstance(settings_type, type) and is_dataclass(settings_type)):
        yield "its settings must be a dataclass"
        return
    for each in fields(settings_type):
        if "group" in each.metadata:
            yield from _settings_faults(each.metadata["group"])
        elif "key" not in each.metadata:
            yield f"its setting {each.name} must be declared with key(default, parser, help)"
        elif (parsed := _parsed_default(each.metadata["key"])) is not None:
            yield f"the default of {each.name} is not parsed, so write {parsed!r} instead of {each.default!r}"


def _parsed_default(key: Key) -> Any:
    """Return what a default that was written as one would type it stands for, else None."""
    with contextlib.suppress(SettingsError, ValueError):  # a word such as "auto" may be only a default
        if isinstance(key.default, str) and isinstance(parsed := key.parse(key.default), int | float | tuple):
            return parsed
    return None


def checked(task: Task[Any]) -> Task[Any]:
    """Return the task with checks around its plan and its phases, so that no mistake spoils an artifact."""
    return replace(task, label=partial(_label, task), plan=partial(_plan, task))


def _mistake(task: str, what: str) -> PrepError:
    return PrepError(f"The code of task={task} has a mistake: {what}.")


def _label(task: Task[Any], settings: Any) -> str:
    try:
        return task.label(settings)
    except (TypeError, AttributeError, IndexError):
        if not any(value in (None, ()) for value in vars(settings).values()):
            raise
        return ""  # a required key may be missing, which is for the plan to say


def _plan(task: Task[Any], settings: Any, job: Job) -> Plan:
    plan = task.plan(settings, job)
    if fault := next(_plan_faults(plan), None):
        raise _mistake(task.name, fault)
    checks = _PhaseChecks(task.name, is_summed=plan.finish is collect_units)
    if isinstance(plan.units, Mapping):
        units: Any = {name: checks.map(each) for name, each in plan.units.items()}
    else:
        units = plan.units and checks.map(plan.units)
    phases = [partial(checks.phase, make) for make in plan.phases]
    return replace(plan, finish=partial(checks.finish, plan), units=units, phases=phases)


def _plan_faults(plan: Any) -> Iterator[str]:
    if not isinstance(plan, Plan):
        yield f"plan returned {type(plan).__name__}, not a Plan"
    if not _is_list_of(plan.targets, Target):
        yield "Plan takes a list of targets, as in Plan([target], ...)"
    by_position = isinstance(plan.describe, Map | Mapping | Sequence)
    if not isinstance(plan.units, Map | Mapping | None) or not callable(plan.finish) or by_position:
        yield "Plan takes its units as units=Map(source, run), or as phases=[...]"
    if not (isinstance(plan.phases, Sequence) and all(map(callable, plan.phases))):
        yield "the phases of a Plan must be a list of functions, such as [lambda stages: Map(source, run)]"
    for target in plan.targets:
        if not _is_list_of(target.inputs, Input):
            yield "the inputs of a Target must be a list of Input, such as [Input.of_file(path)]"
        if isinstance(target.files, str | Iterator) or not all(isinstance(n, str) for n in target.files):
            yield "the files of a Target must be a list of names, each a str"
        for entry in target.inputs:
            if entry.mtime_ns is not None and os.path.isdir(entry.path):
                yield (
                    f"the input {printable(entry.path)} is a folder, so a change in its files would be missed. "
                    "Give the Target an Input for each file; files_in lists them"
                )


@dataclass(frozen=True)
class _PhaseChecks:
    """Wraps a plugin's phases. Faulty work is refused before it is journaled: corrected code would not redo it."""

    task: str
    is_summed: bool
    """Whether the plan has no `finish`, so that the results are added up."""

    def phase(self, make: Callable[[Sequence[Stage]], Phase], stages: Sequence[Stage]) -> Phase:
        phase, taken = make(stages), frozenset(stages[0].unit_results)
        self._require(
            isinstance(phase, Map | Fold), f"a phase returned {type(phase).__name__}, not a Map or a Fold"
        )
        return self.map(phase, taken) if isinstance(phase, Map) else self._fold(phase, taken, len(stages))

    def map(self, phase: Map[Any], taken: Container[str] = ()) -> Map[Any]:
        self._require(callable(phase.source), "the source of a Map must be a function, such as lambda: units")
        self._require(
            callable(phase.run or phase.run_many), "a Map needs a function that does a unit: Map(source, run)"
        )
        self._require(not isinstance(phase.run_many, int), "a Map takes its total as total=...")

        def source() -> Iterator[Unit[Any]]:
            for unit in phase.source():
                is_unit = isinstance(unit, Unit) and isinstance(unit.key, str)
                self._require(
                    is_unit, "the source of a Map must yield Unit(key, item), with a str as the key"
                )
                self._require_new(unit.key, taken)
                yield unit

        def run(stage: Stage, item: Any) -> Any:
            assert phase.run
            with stage.created_by_this_thread() as names:
                result = phase.run(stage, item)
            lost = [name for name in names if stage.finished(name) is None]
            self._require(not lost, f"a unit created {some(lost)} but did not call stage.keep(file)")
            self._require_json(result, "a unit must return JSON data")
            is_counts = isinstance(result, dict) and all(isinstance(n, int | float) for n in result.values())
            self._require(
                is_counts or result is None or not self.is_summed,
                'a unit must return None or a dict of numbers, such as {"rows": 3}, unless the Plan has a finish',
            )
            return result

        return replace(phase, source=source, run=phase.run and run)

    def _fold(self, phase: Fold[Any, Any], taken: Container[str], stages: int) -> Fold[Any, Any]:
        is_whole = isinstance(phase.key, str) and all(map(callable, [phase.source, phase.run, phase.consume]))
        self._require(is_whole, "a Fold takes a str and three functions: Fold(key, source, run, consume)")
        self._require_new(phase.key, taken)

        def source(start: Position) -> Iterator[OrderedUnit[Any]]:
            last = None
            for unit in phase.source(start):
                self._require(
                    isinstance(unit, OrderedUnit)
                    and isinstance(unit.position, Position)
                    and callable(unit.batches),
                    "the source of a Fold must yield OrderedUnit(Position(...), source_bytes, a function)",
                )
                # Otherwise a resumed job would take some batches twice, and ranks would confuse their results.
                self._require(
                    unit.position >= start and (last is None or unit.position[:2] > last),
                    "the source of a Fold must begin at the position that it is given, and its positions must rise",
                )
                last = unit.position[:2]
                yield replace(unit, batches=partial(batches, unit))

        def batches(unit: OrderedUnit[Any]) -> Iterator[Callable[[], Any]]:
            for batch in unit.batches():
                self._require(
                    callable(batch), "the batches of an OrderedUnit must each be a function that reads one"
                )
                yield batch

        def store(result: Any) -> tuple[Any, dict[str, Any]]:
            data, arrays = phase.store(result)
            self._require_json(
                data, "ranks store a Fold's results, so these must be JSON data, or it needs `store`"
            )
            return data, arrays

        def consume(feed: Feed) -> Sequence[Outcome]:
            return self._outcomes("consume", phase.consume(feed), stages)

        return replace(phase, source=source, store=store, consume=consume)

    def finish(self, plan: Plan, stages: Sequence[Stage]) -> Sequence[Outcome]:
        outcomes = self._outcomes("finish", plan.finish(stages), len(stages))
        for stage, outcome in zip(stages, outcomes, strict=True):
            missing = sorted(set(stage.target.files).difference(entry.path for entry in outcome.files))
            self._require(
                not missing,
                f"Target.files names {some(missing)}, which the finished artifact would lack. "
                "Keep each file and list it in the Outcome, or use Target.patterns for optional files",
            )
        return outcomes

    def _outcomes(self, function: str, outcomes: Sequence[Outcome], stages: int) -> Sequence[Outcome]:
        is_complete = _is_list_of(outcomes, Outcome) and len(outcomes) == stages
        self._require(is_complete, f"{function} must return a list with one Outcome for each stage")
        for outcome in outcomes:
            is_typed = _is_list_of(outcome.files, FileEntry) and isinstance(outcome.stats, dict)
            self._require(is_typed, "an Outcome takes a list of the entries of kept files, and a dict")
            self._require_json(outcome.stats, "the stats of an Outcome must be JSON data")
        return outcomes

    def _require(self, condition: bool, what: str) -> None:
        if not condition:
            raise _mistake(self.task, what)

    def _require_new(self, key: str, taken: Container[str]) -> None:
        self._require(key not in taken, f"two phases have the key {printable(key)}. Give each its own prefix")

    def _require_json(self, value: Any, what: str) -> None:
        try:
            json.dumps(value)
        except (TypeError, ValueError) as error:
            raise _mistake(self.task, f"{what}. {error}") from error


def _is_list_of(items: Any, kind: type) -> bool:
    return isinstance(items, Sequence) and all(isinstance(each, kind) for each in items)


def files_in(folder: str | Path, pattern: str, job: Job) -> list[Path]:
    """List the files below a folder whose names match a glob, in natural order.

    Hidden files, manifests and the job's own output folder are left out.
    """
    root, out = Path(folder), job.out.resolve()
    if not root.exists():
        refuse_url(root)
        raise not_found(root)
    if not root.is_dir():
        raise InputError(f"{printable(str(root))} is a file. Name a folder.")
    if root.resolve() == out:
        raise InputError(f"{printable(str(root))} is both the input and out. Choose another out.")
    found = [path for path in _walk(root, {out, root.resolve()}) if fnmatch.fnmatchcase(path.name, pattern)]
    if not found:
        raise InputUnavailable(f"{printable(str(root))} has no file that matches {pattern}.")
    return found


def _walk(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    """Yield the files below a folder. Links are followed, but each folder is read once."""
    for name in sorted(os.listdir(folder), key=natural_key):
        if name.startswith(".") or name.endswith(SUFFIX):
            continue
        if not (path := folder / name).is_dir():
            yield path
        elif (real := path.resolve()) not in skipped:
            skipped.add(real)
            yield from _walk(path, skipped)
