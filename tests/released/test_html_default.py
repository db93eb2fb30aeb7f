from pathlib import Path

import pytest

from prep import PrepError
from tests.corpora import expected, tokenize, written
from tests.inspection.made import faults
from tests.released.corrections import run


def test_html_that_was_read_with_its_markup_is_right_and_is_kept(second_release):
    Path("a.html").write_text("<p>A page.</p>")
    line = "task=tokenize dataset.path=a.html val_tokens=0 out=out"
    second_release(*line.split())
    assert faults("out") == []
    with pytest.raises(PrepError, match=r"dataset\.markup=true"):
        run(line)
    assert run(f"{line} dataset.markup=true").state == "reused"
    tokenize("a.html", "again", val_tokens=0, dataset={"markup": True})
    assert written("out") == written("again") == expected(["<p>A page.</p>"], val_tokens=0)
