import contextlib
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.engine.job import Job, Target
from prep.engine.stage import Stage
from prep.engine.stream import Stream
from prep.tokenizers.documents import Documents, as_array
from prep.tokens.cut import Budget, Cut, SplitCounts
from prep.tokens.held_out import SeenTexts
from tests.corpora import cut_documents


@given(
    st.lists(st.lists(st.integers(0, 25), max_size=12)),
    st.none() | st.integers(1, 80),
    st.integers(0, 30),
    st.integers(1, 6) | st.just(2**62),
)
def test_the_cut_equals_a_plain_loop_however_rows_are_batched(batches, tokens, val_tokens, val_every):
    """A text is a number. It is 0 for an empty row, and otherwise encodes to up to eight ids."""

    def encode(text):
        return [text] * (text % 9)

    ours = {"val": [], "train": []}
    with (
        tempfile.TemporaryDirectory() as out,
        contextlib.closing(Stage(Job("", Path(out)), Target("t", None, []))) as stage,
    ):
        stage.folder.mkdir(parents=True)
        cut = Cut(
            Budget(tokens, val_tokens, val_every), SeenTexts(Stream(stage), True) if val_tokens else None
        )
        for batch in batches:
            ids = [[*encode(text), -1] if text else [] for text in batch]
            if cut.full:
                continue
            lengths, hashes = (
                np.array([*map(len, ids)], np.int64),
                np.array(batch, np.uint64) << np.uint64(15),
            )
            documents = Documents(np.array([i for row in ids for i in row], np.int64), lengths)
            choice = cut.choose(lengths, hashes)
            for split, chosen in ("val", choice.val), ("train", choice.train):
                ours[split] += [i for run in documents.take(chosen) for i in as_array(run.ids).tolist()]
                getattr(cut, split).include(SplitCounts.of(lengths[chosen]))
            cut.advance(choice, hashes)
    rows = [text for batch in batches for text in batch]
    plain = cut_documents(rows, tokens, val_tokens, val_every, encode=encode, eot=-1)
    assert ours == {split: [i for row in documents for i in row] for split, documents in plain.items()}


@pytest.mark.parametrize("start, stop", [(0, 12), (2, 7), (6, 9), (5, 5), (0, -1), (11, 99)])
def test_rows_are_taken_without_a_copy_and_can_be_sliced(start, stop):
    documents = Documents(np.arange(18), np.full(6, 3))
    [taken] = documents.take(np.array([0, 1, 3, 5]))
    documents.ids[:] += 100
    expected = [100 + i for i in range(18) if i // 3 in (0, 1, 3, 5)][start:stop]
    assert (as_array(taken.ids[start:stop]).tolist(), len(taken.ids[start:stop])) == (expected, len(expected))
