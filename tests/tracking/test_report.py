"""The report, as an HTML parser sees it."""

import math
from html.parser import HTMLParser

import pytest

from prep.core.sections import Bars, Passage, Passages, Table
from prep.engine.manifest import FileEntry
from prep.stores.files import Input
from prep.tracking.report import Report, render
from tests.tracking.conftest import manifest


class Page(HTMLParser):
    def __init__(self, *sections, title="title", manifests=()):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(render(Report(title, {title: title}, sections, manifests)).encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def page_full_of(text):
    made = manifest(settings={text: text}, inputs=[Input(text, text)], files=[FileEntry(text, 1, text)])
    return Page(
        Table(text, [text], [[text]], text),
        Bars(text, [text], [-1], text, text, text),
        Bars(text, [f"a long name, {text}"], [1], text, text, text),
        Passages(text, [Passage(text, [(text, True), (text, False)])]),
        title=text,
        manifests=[made],
    )


def test_markup_stays_text_and_nothing_is_fetched():
    markup = '"><script src=x></script></pre>{{ 1 }}'
    page = page_full_of(markup)
    assert [tag for tag, _ in page.tags] == [tag for tag, _ in page_full_of("plain").tags]
    assert markup in page.text
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.tags)


def test_controls_and_lone_surrogates_are_shown_escaped():
    text = page_full_of("a\x1b\0\ud800\u202e").text
    assert r"a\x1b\x00\ud800\u202e" in text
    assert not set("\x1b\0\u202e") & set(text)


def test_bars_are_as_high_as_their_values():
    heights = [float(bar["height"]) for bar in Page(Bars("b", "abc", [10, 20, -40])).all("rect")]
    assert [height / heights[0] for height in heights] == pytest.approx([1, 2, 4], rel=0.01)


@pytest.mark.parametrize("values", [[], [0], [math.nan, math.inf], [1e-9, 3e-9], [2**63], range(3000)])
def test_any_values_give_a_chart_with_few_labels(values):
    page = Page(Bars("b", [str(value) for value in values], values))
    assert 4 <= len(page.all("text")) < 40


def test_long_names_of_bars_are_shown_whole_with_their_values():
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    page = Page(Bars("b", names, [2000, 500], "file", "MB"))
    assert f"{names[0]}2,000 MB" in page.text
    assert [bar["style"] for bar in page.all("i")] == ["width: 100.0%", "width: 25.0%"]


def test_formatted_numbers_align_as_numbers():
    page = Page(Table("t", "abcd", [["7", "5.2%", "-3e-05", "65.5 kB"], ["word", "1%", "-", "1 B"]]))
    assert [cell["class"] for cell in page.all("td")[:4]] == ["text", "number", "number", "number"]


def test_long_lists_are_cut_and_counted():
    page = Page(manifests=[manifest(inputs=[Input(f"/data/{n}") for n in range(2050)])])
    assert "and 2,000 more" in page.text
    assert "2 MB" in page.text and "ab" * 32 in page.text
