"""Makes a Step of each filter and edit: compares a built-in one's figures with its keys, or calls a function."""

from typing import Any

import numpy as np
import pyarrow as pa

from prep.cleaning.filters import EMPTY, OFF, Filter
from prep.cleaning.functions import UserFunction
from prep.cleaning.languages import limits_by_language
from prep.cleaning.steps import DocumentBatch, Step, Verdict
from prep.core.arrays import Array
from prep.text.arrow import is_valid, string_array
from prep.text.batch import Batch


def filter_step(name: str, keys: Filter) -> Step:
    """Make the Step of a built-in filter. A document is removed by the first rule that it breaks."""
    trial = keys.measure(DocumentBatch(Batch(string_array([""]), 0)))  # tells the rules, and whether it edits
    limits = {}
    for rule in trial.figures:
        if (limit := rule == EMPTY or getattr(keys, rule)) is not False and limit != OFF:
            is_default = limit == getattr(type(keys), rule, None)
            limits[rule] = limits_by_language(f"{name}.{rule}", 0 if limit is True else limit, is_default)

    def judge(documents: DocumentBatch) -> Verdict:
        figures, texts = keys.measure(documents)
        first, languages = np.zeros(len(documents.rows), np.uint16), documents.languages
        for number, (rule, limit) in reversed(list(enumerate(limits.items(), 1))):
            breaks = np.less if rule.startswith("min_") else np.greater
            first[breaks(figures[rule], limit[languages])] = number
        return Verdict(first, texts)

    return Step(name, list(limits), judge, edits=trial.texts is not None)


def function_step(reference: str) -> Step:
    """Make the Step of a user's function, which takes a RecordBatch and returns True for each row to keep."""
    keep = UserFunction(reference).caller(_booleans, "one boolean per row, True to keep it")
    return Step(reference, ["rejected"], lambda documents: Verdict(~keep(documents.columns)))


def edit_step(function: UserFunction) -> Step:
    """Make the Step of a user's function, which takes a RecordBatch and returns each row's new text."""
    edit = function.caller(_texts, "one string per row")

    def judge(documents: DocumentBatch) -> Verdict:
        return Verdict(np.zeros(len(documents.rows), bool), edit(documents.columns))

    return Step("edit", [], judge, edits=True)


def as_column(answer: Any) -> pa.Array:
    """Convert a function's answer to an Arrow array, or raise ValueError with what it is instead."""
    if isinstance(answer, pa.ChunkedArray):
        answer = answer.combine_chunks()
    if not isinstance(answer, pa.Array):
        _require_sequence(answer)
        try:
            answer = pa.array(answer)
        except (pa.ArrowException, OverflowError, TypeError) as error:
            raise ValueError(f"values that make no column ({error})") from None
    if not is_valid(answer):
        raise ValueError("text that is not UTF-8")
    return answer.combine_chunks() if isinstance(answer, pa.ChunkedArray) else answer


def _texts(answer: Any) -> pa.LargeStringArray:
    if (texts := as_column(answer)).null_count:
        raise ValueError("nulls")
    if texts.type not in (pa.string(), pa.large_string(), pa.string_view()):
        raise ValueError(f"values of type {texts.type}")
    return texts.cast(pa.large_string())


def _require_sequence(answer: Any) -> None:
    is_array = hasattr(answer, "__array__") and not isinstance(answer, pa.RecordBatch | pa.Table)
    if not (is_array or isinstance(answer, list | tuple)):
        raise ValueError("None" if answer is None else f"an object of type {type(answer).__name__}")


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
