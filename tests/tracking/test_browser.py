"""Reports of real jobs whose inputs hold markup, in Debian's Chromium."""

import http.server
import json
import os
import signal
import subprocess
import threading
from html.parser import HTMLParser

import numpy as np
import pytest

import prep
from tests.gguf_made import write_gguf
from tests.tokenizers_made import byte_level, saved

pytestmark = pytest.mark.peer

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
