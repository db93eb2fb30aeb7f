"""The report, as an HTML parser sees it and in Debian's Chromium."""

import http.server
import json
import math
import os
import signal
import subprocess
import threading
from html.parser import HTMLParser

import numpy as np
import pytest

import prep
from prep.core.sections import Bars, Passage, Passages, Table
from prep.engine.manifest import FileEntry
from prep.stores.files import Input
from prep.tracking.report import Report, render
from tests.gguf_made import write_gguf
from tests.tokenizers_made import byte_level, saved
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


# It has no slash, so it can name a folder.
IN_PATH = "\"><img src=path onerror=document.title='ran'>"
IN_TENSOR = '"></svg><script>document.title="ran"</script><img src=tensor>'
IN_DOCUMENT = "</pre><script src=document></script><style>@import 'style';</style><b>&amp;</b>"

# A frame of the same origin, as MLflow has, lets a script outside the report read its DOM.
FRAME = """<!doctype html><link rel=icon href=data:,><body><script>
function look(page) {
  const all = [...page.querySelectorAll("*")];
  document.body.textContent = JSON.stringify({
    title: page.title,
    text: page.body.textContent,
    tags: [...page.body.querySelectorAll("*")].map(each => each.localName),
    attributes: all.flatMap(each => each.getAttributeNames()),
    background: page.defaultView.getComputedStyle(page.body).backgroundColor,
  });
}
</script><iframe src=report.html onload=look(this.contentDocument)></iframe>"""


class Body(HTMLParser):
    def handle_data(self, data):
        if data.strip():
            self.text = data


def open_in_chromium(report, profile, *flags):
    """What the DOM holds once the report has loaded, and every path that the browser asked for."""
    pages, asked = {"/": FRAME.encode(), "/report.html": report}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(pages.get(self.path, b""))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [
            *("chromium", "--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
            *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            *(f"--user-data-dir={profile}", *flags, "--dump-dom", f"http://127.0.0.1:{server.server_port}/"),
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as browser:
            try:
                dom = browser.communicate(timeout=60)[0]
            finally:
                if browser.poll() is None:
                    os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()
    body = Body()
    body.feed(dom.decode())
    return json.loads(body.text), asked


def tokenize(folder, **keys):
    (folder / "rows.jsonl").write_text((json.dumps({"text": IN_DOCUMENT}) + "\n") * 4)
    tokenizer = {"name": saved(byte_level(), folder.parent / "tokenizer")}
    prep.run(
        "tokenize", dataset={"path": str(folder)}, tokenizer=tokenizer, tokens="all", val_tokens=0, **keys
    )
    return IN_DOCUMENT


def extract(folder, **keys):
    model = write_gguf(folder / "model.gguf", {IN_TENSOR: np.arange(64, dtype="f4")})
    prep.run("gguf_extract", input=str(model), tensors="all", **keys)
    return IN_TENSOR


@pytest.mark.parametrize(("job", "dark"), [(tokenize, False), (extract, True)])
@pytest.mark.peer
def test_markup_in_real_inputs_stays_text_and_nothing_is_fetched(job, dark, tmp_path, store, client):
    (folder := tmp_path / IN_PATH).mkdir()
    markup = job(folder, out="out", tracking={"uri": store.uri, "experiment": store.experiment})
    [run] = client.search_runs([client.get_experiment_by_name(store.experiment).experiment_id])
    with open(client.download_artifacts(run.info.run_id, "report.html", str(tmp_path)), "rb") as file:
        scheme = f"--blink-settings=preferredColorScheme={int(not dark)}"
        page, asked = open_in_chromium(file.read(), tmp_path / "profile", scheme)

    assert not {"script", "img", "style", "b"} & set(page["tags"])
    assert not {"src", "href", "onerror"} & set(page["attributes"])
    assert markup in page["text"] and IN_PATH in page["text"]
    assert page["title"] != "ran"
    assert asked == ["/", "/report.html"]
    assert (int(page["background"].removeprefix("rgb(").split(",")[0]) < 128) == dark
