"""Makes a Step of each filter: compares a built-in one's figures with its keys, or calls the user's function."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from prep.cleaning.filters import EMPTY, OFF, Filter, load_filter
from prep.cleaning.steps import DocumentBatch, Step, Verdict
from prep.core.arrays import Array
from prep.core.errors import SettingsError, one_line
from prep.core.user_code import describe_error
from prep.text.arrow import string_array
from prep.text.batch import Batch


def filter_step(name: str, keys: Filter) -> Step:
    """Make the Step of a built-in filter. A document is removed by the first rule that it breaks."""
    trial = keys.measure(DocumentBatch(Batch(string_array([""]), 0)))  # tells the rules, and whether it edits
    limits = {rule: rule == EMPTY or getattr(keys, rule) for rule in trial.figures}
    limits = {rule: limit for rule, limit in limits.items() if limit is not False and limit != OFF}

    def judge(documents: DocumentBatch) -> Verdict:
        figures, texts = keys.measure(documents)
        first = np.zeros(len(documents.rows), np.uint16)
        for number, (rule, limit) in reversed(list(enumerate(limits.items(), 1))):
            highest = limit if rule.startswith("max_") else 0
            first[figures[rule] < limit if rule.startswith("min_") else figures[rule] > highest] = number
        return Verdict(first, texts)

    return Step(name, list(limits), judge, edits=trial.texts is not None)


def function_step(reference: str) -> Step:
    """Make the Step of a user's function, which takes a RecordBatch and returns True for each row to keep."""
    function = load_filter(reference)

    def judge(documents: DocumentBatch) -> Verdict:
        batch = documents.columns
        try:
            answer = function(batch)
        except (Exception, SystemExit) as error:
            raise SettingsError(f"The filter {reference} failed: {describe_error(error)}") from error
        try:
            if len(keep := _booleans(answer)) != len(batch):
                raise ValueError(f"{len(keep):,} values for {len(batch):,} rows")
        except ValueError as error:
            raise SettingsError(
                f"The filter {reference} returned {one_line(error)}.\n"
                f"It must return one boolean per row, True to keep it.{_definition(function)}"
            ) from None
        return Verdict(~keep)

    return Step(reference, ["rejected"], judge)


def _booleans(answer: Any) -> Array:
    """Convert an answer to a numpy array, or raise ValueError with what it is instead."""
    if isinstance(answer, pa.ChunkedArray):
        answer = answer.combine_chunks()
    if isinstance(answer, pa.Array):
        if answer.null_count:
            raise ValueError("nulls, which fill_null(False) would replace")
        if answer.type != pa.bool_():
            raise ValueError(f"values of type {answer.type}")
        bits = np.unpackbits(np.frombuffer(answer.buffers()[1] or b"", np.uint8), bitorder="little")
        return bits[answer.offset : answer.offset + len(answer)].view(bool)
    if isinstance(answer, list | tuple):
        for value in answer:
            if not isinstance(value, bool | np.bool_):
                raise ValueError("nulls" if value is None else f"values of type {type(value).__name__}")
        return np.array(answer, bool)
    if isinstance(answer, pa.RecordBatch | pa.Table) or not hasattr(answer, "__array__"):
        raise ValueError("None" if answer is None else f"an object of type {type(answer).__name__}")
    if np.ma.is_masked(answer):
        raise ValueError("masked values")
    array = np.asarray(answer)
    if array.ndim != 1:
        raise ValueError(f"an array of shape {array.shape}")
    if array.dtype == object:
        return _booleans(array.tolist())
    if array.dtype != bool:
        raise ValueError(f"values of type {array.dtype}")
    return array


def _definition(function: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"\nIt is defined in {code.co_filename}, line {code.co_firstlineno}." if code else ""
