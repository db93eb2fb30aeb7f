from pathlib import Path

from tests.corpora import expected, tokenize, written
from tests.inspection.made import faults


def test_a_page_that_was_read_with_its_markup_is_reported_and_rebuilt(second_release):
    Path("a.html").write_text("<p>A page.</p>")
    second_release("task=tokenize", "dataset.path=a.html", "val_tokens=0", "out=out")
    assert "markup" in faults("out")[0]
    tokenize("a.html", val_tokens=0)
    assert written("out") == expected(["A page."], val_tokens=0) and faults("out") == []
