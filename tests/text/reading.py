"""Reads a file through the readers, calling its batches in reverse to show that their order does not matter."""

from dataclasses import dataclass, field

from prep.text.batch import LongText, ReadOptions
from prep.text.files import find_files
from prep.text.readers.detect import units_of


@dataclass
class Read:
    texts: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    """(row, line from 1 or None, cause)"""
    batches: int = 0
    source_bytes: int = 0


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    (file,) = find_files([str(path)])
    batches = [batch for unit in units_of(file, ReadOptions(**options)) for batch in unit.batches()]
    result, lines = Read(batches=len(batches)), 0
    for batch in reversed([batch() for batch in reversed(batches)]):
        result.source_bytes += batch.source_bytes
        if isinstance(batch, LongText):
            result.texts.append(batch)
            continue
        batch.texts.validate(full=True)
        assert str(batch.texts.type) == "large_string"
        for fault in batch.faults:
            assert not batch.texts[fault.row].is_valid
            line = None if fault.line is None else lines + fault.line + 1
            result.faults.append((len(result.texts) + fault.row, line, fault.cause))
        result.texts += batch.texts.to_pylist()
        lines += batch.lines
    return result


def texts_of(path, content=None, **options):
    result = read(path, content, **options)
    assert result.faults == []
    return result.texts


def cause(path, content=None, **options):
    ((_, _, why),) = read(path, content, **options).faults
    return why
