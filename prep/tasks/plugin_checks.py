"""Checks what a plugin hands to the engine, so that a mistake is named before it spoils an artifact."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from prep.core.errors import PrepError
from prep.core.names import printable, some
from prep.engine.plan import Job, Outcome, Plan, Target, collect_units
from prep.engine.stage import Stage
from prep.engine.units import Unit, Units
from prep.stores.files import Input
from prep.tasks.task import Task


def checked(task: Task[Any]) -> Task[Any]:
    """Return the task with checks around its plan, its units and its last step."""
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

    def wrap(units: Units[Any]) -> Units[Any]:
        if not callable(units.source):
            raise _mistake(task.name, "the source of Units must be a function, such as lambda: units")
        run = units.run and partial(_run, units, plan.finish is collect_units)
        return replace(units, source=partial(_source, task.name, units), run=run)

    if isinstance(plan.units, Mapping):
        units: Any = {name: wrap(each) for name, each in plan.units.items()}
    else:
        units = plan.units and wrap(plan.units)
    return replace(plan, finish=partial(_finish, plan), units=units)


def _plan_faults(plan: Any) -> Iterator[str]:
    if not isinstance(plan, Plan):
        yield f"plan returned {type(plan).__name__}, not a Plan"
    if not _is_list_of(plan.targets, Target):
        yield "Plan takes a list of targets, as in Plan([target], ...)"
    if not isinstance(plan.units, Units | Mapping | None) or not callable(plan.finish):
        yield "Plan takes its units as units=Units(source, run)"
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


def _is_list_of(items: Any, kind: type) -> bool:
    return isinstance(items, Sequence) and all(isinstance(each, kind) for each in items)


def _source(task: str, units: Units[Any]) -> Iterator[Unit[Any]]:
    for unit in units.source():
        if not isinstance(unit, Unit) or not isinstance(unit.key, str):
            raise _mistake(task, "the source of Units must yield Unit(key, item), with a str as the key")
        yield unit


def _run(units: Units[Any], summed: bool, stage: Stage, item: Any) -> Any:
    """Run a unit, and refuse a faulty one before it is journaled: corrected code would not run it again."""
    assert units.run
    with stage.created_by_this_thread() as names:
        result = units.run(stage, item)
    if lost := [name for name in names if stage.finished(name) is None]:
        raise _mistake(stage.job.task, f"a unit created {some(lost)} but did not call stage.keep(file)")
    try:
        json.dumps(result)
    except (TypeError, ValueError) as error:
        raise _mistake(stage.job.task, f"a unit must return JSON data. {error}") from error
    is_counts = isinstance(result, dict) and all(isinstance(each, int | float) for each in result.values())
    if summed and result is not None and not is_counts:
        raise _mistake(
            stage.job.task,
            'a unit must return None or a dict of numbers, such as {"rows": 3}, unless the Plan has a finish',
        )
    return result


def _finish(plan: Plan, stages: Sequence[Stage]) -> Sequence[Outcome]:
    outcomes, task = plan.finish(stages), stages[0].job.task
    if not _is_list_of(outcomes, Outcome) or len(outcomes) != len(stages):
        raise _mistake(task, "finish must return a list with one Outcome for each stage")
    for stage, outcome in zip(stages, outcomes, strict=True):
        if missing := set(stage.target.files).difference(entry.path for entry in outcome.files):
            raise _mistake(
                task,
                f"Target.files names {some(sorted(missing))}, which the finished artifact would lack. "
                "Keep each file and list it in the Outcome, or use Target.patterns for optional files",
            )
    return outcomes
