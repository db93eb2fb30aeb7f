"""The Steps of `annotate` and `keep`.

Annotations run from the cheapest, and each part of `keep` that is joined by `and` applies once its columns exist.
No annotation sees another, so this order changes how many rows are scored, and nothing that is kept.
"""

import ast
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from prep.cleaning.annotation.fasttext_file import LABEL_PREFIX
from prep.cleaning.annotation.models import Annotation, Classifier, ScoringModel, columns_of
from prep.cleaning.filter_steps import as_column
from prep.cleaning.functions import UserFunction
from prep.cleaning.steps import DocumentBatch, Step, Verdict
from prep.core.arrays import Array
from prep.core.errors import InputError, SettingsError, nearest
from prep.core.untrusted import printable, some
from prep.text.arrow import as_arrow, string_array
from prep.text.batch import Batch
from prep.text.readers.filters import filtered, table_columns
from prep.text.where import parse_where

Annotator = Callable[[DocumentBatch], dict[str, pa.Array]]


def annotation_steps(annotations: Sequence[Annotation], keep: str | None) -> list[Step]:
    made_by = {column: each.name for each in annotations for column in _possible_columns(each)}
    waiting = {
        part: {made_by.get(field.partition(".")[0]) for field in parse_where(part).fields} - {None}
        for part in (_parts(keep) if keep else ())
    }
    tested = set().union(*waiting.values())
    steps, done = [], set[str]()
    for each in [
        None,
        *sorted(annotations, key=lambda each: (each.name not in tested, each.cost, each.name)),
    ]:
        if each:
            steps.append(_annotation_step(each, made_by))
            done.add(each.name)
        if ready := [part for part, needed in waiting.items() if needed <= done]:
            steps += [_keep_step(part, made_by) for part in ready]
            waiting = {part: needed for part, needed in waiting.items() if part not in ready}
    return steps


def _parts(condition: str) -> list[str]:
    match root := ast.parse(condition.strip(), mode="eval").body:
        case ast.BoolOp(ast.And(), parts):
            return list(map(ast.unparse, parts))
    return [ast.unparse(root)]


def _possible_columns(annotation: Annotation) -> Sequence[str]:
    has_score = isinstance(annotation.source, ScoringModel) and annotation.label is None
    return columns_of(annotation.name)[: 1 + has_score]


def lazily(model: ScoringModel) -> Callable[[], Classifier]:
    """Return a function that loads the model when the first thread asks for it."""
    lock, load = threading.Lock(), functools.cache(model.load)

    def loaded() -> Classifier:
        with lock:
            return load()

    return loaded


def label_columns(name: str, names: Sequence[str], labels: Array, scores: Array) -> dict[str, pa.Array]:
    used, places = np.unique(labels, return_inverse=True)
    best = string_array([*(names[each] for each in used.tolist()), None]).cast(pa.string())
    places[np.isnan(scores)] = len(used)
    return dict(zip(columns_of(name), (best.take(as_arrow(places)), as_arrow(scores)), strict=True))


def _annotation_step(annotation: Annotation, annotated: Collection[str]) -> Step:
    name, source = annotation.name, annotation.source
    if isinstance(source, UserFunction):
        annotate = _by_function(name, source, annotated)
    else:
        annotate = _by_model(name, source, annotation.label)

    def judge(documents: DocumentBatch) -> Verdict:
        present = [*documents.source_columns.column_names, *documents.annotations]
        for column in (each for each in _possible_columns(annotation) if each in present):
            raise SettingsError(
                printable(f"annotate.{name}: there is a column {column} already. Choose another name.")
            )
        return Verdict(np.zeros(len(documents.rows), bool), annotations=annotate(documents))

    return Step(
        f"annotate.{name}", [], judge, runs_torch=isinstance(source, ScoringModel) and not source.is_fasttext
    )


def _by_function(name: str, function: UserFunction, annotated: Collection[str]) -> Annotator:
    call = function.caller(as_column, "one value per row")

    def annotate(documents: DocumentBatch) -> dict[str, pa.Array]:
        others = [column for column in documents.annotations if column in annotated]
        return {name: call(documents.columns.drop_columns(others))}

    return annotate


def _by_model(name: str, model: ScoringModel, label: str | None) -> Annotator:
    load = lazily(model)

    def annotate(documents: DocumentBatch) -> dict[str, pa.Array]:
        names, wanted = load().labels, None
        if label is not None:
            wanted = next((n for n, each in enumerate(names) if label in (each, LABEL_PREFIX + each)), None)
        if wanted is None and (label is not None or (load().is_regression and len(names) > 1)):
            raise SettingsError(
                printable(
                    f"Set annotate.{name}.label to one of {some(names, 20)}.{nearest(label or '', names)}"
                )
            )
        labels, scores = load().predict(documents.texts, wanted)
        if label is not None or load().is_regression:
            return {name: as_arrow(scores)}
        return label_columns(name, names, labels, scores)

    return annotate


def _keep_step(condition: str, annotated: Collection[str]) -> Step:
    where = replace(parse_where(condition), key="keep", file="the rows")

    def judge(documents: DocumentBatch) -> Verdict:
        table = pa.Table.from_batches([documents.columns])
        names = list(_dotted_names(table.schema))
        for field in (each for each in where.fields if each not in names):
            known = list(dict.fromkeys([*names, *(each for each in annotated if each != field)]))
            raise InputError(
                printable(f"keep: there is no column {field} among {some(known, 20)}.{nearest(field, known)}")
            )
        failed = filtered(Batch(documents.texts, 0), where, table_columns(where, table)).filtered
        assert failed is not None
        return Verdict(failed.to_numpy(zero_copy_only=False))

    return Step("keep", [condition], judge)


def _dotted_names(fields: pa.Schema | pa.StructType, prefix: str = "") -> Iterator[str]:
    for field in fields:
        yield prefix + field.name
        if pa.types.is_struct(field.type):
            yield from _dotted_names(field.type, f"{prefix}{field.name}.")
