import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import prep
from prep.cli.main import main
from prep.core.errors import ConflictError
from prep.engine.manifest import manifests_in
from prep.inspection.artifact import rebuild_command
from prep.tasks.inspect import inspection_of
from prep.text.recorded import recorded_dataset
from tests.corpora import write_jsonl, write_parquet
from tests.hub_server import HubServer

ITEMS = [" ".join(f"item{item}word{n}" for n in range(12)) for item in range(4)]
DOCUMENTS = ["A clean page.", f"Quiz: {ITEMS[1].upper()}?", ITEMS[0][:60], f"{ITEMS[3]}\n{ITEMS[2]}"]


def removed(out="out"):
    rows = pq.read_table(f"{out}/removed", columns=["row", "reason", "benchmark", "item"]).to_pylist()
    assert {row.pop("reason") for row in rows} == {"contamination"}
    return [tuple(row.values()) for row in rows]


@pytest.fixture(autouse=True)
def files(own_folder):
    write_parquet(Path("corpus.parquet"), DOCUMENTS)
    write_jsonl(Path("quiz.jsonl"), [{"q": item, "a": "x"} for item in ["short", *ITEMS[:2]]])
    Path("lines.txt").write_text("\n".join(ITEMS[2:]))


def clean(**keys):
    keys = {"dataset": {"path": "corpus.parquet"}, "out": "out", "tracking": "none"} | keys
    return prep.run("clean", **keys)


def test_the_record_names_the_benchmark_and_the_item():
    clean(against=["quiz.jsonl", "lines.txt"], against_columns=["q"])
    assert removed() == [(1, "quiz", 2), (3, "lines", 0)]
    assert pq.read_table("out/kept")["text"].to_pylist() == DOCUMENTS[::2]


def test_a_chat_is_checked_through_all_its_turns():
    chats = [[("user", "Hi"), ("assistant", answer)] for answer in ("Hello", ITEMS[3])]
    rows = [{"messages": [{"role": role, "content": said} for role, said in chat]} for chat in chats]
    write_jsonl(Path("chats.jsonl"), rows)
    clean(dataset={"path": "chats.jsonl"}, against="lines.txt")
    assert removed() == [(1, "lines", 1)]


def test_every_way_to_write_a_mapping_makes_the_same_request():
    clean(against={"path": "quiz.jsonl", "columns": ["q", "a"]})
    (manifest,) = manifests_in(Path("out"))
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text(
        "# @package _global_\nagainst:\n  - {path: quiz.jsonl, columns: [q, a]}\n"
    )
    common = ["task=clean", "dataset.path=corpus.parquet", "out=out"]
    for words in (
        [*common, "against=[{path: quiz.jsonl, columns: [q, a]}]"],
        [*common, "against={path:quiz.jsonl,columns:[q,a]}"],
        [*common, "--config-dir", "conf", "experiment=mine"],
        shlex.split(rebuild_command(manifest, inspection_of))[1:],
    ):
        assert main([*words, "tracking=none"]) == 0  # another request would be refused
    assert removed() == [(1, "quiz", 2)]


def test_a_changed_benchmark_makes_another_request():
    clean(against="lines.txt")
    Path("lines.txt").write_text(ITEMS[1])
    with pytest.raises(ConflictError, match=r"lines\.txt changed"):
        clean(against="lines.txt")


# The hub's clients read HF_ENDPOINT at import, so the cases share one process of their own.
ON_HUB = """
import prep
from prep.core.errors import PrepError

keys = {"dataset": {"path": "corpus.parquet"}, "tracking": "none"}
prep.run("clean", against=["org/tested", "org/single"], out="out", **keys)
try:
    prep.run("clean", against="org/unclear", out="unclear", **keys)
except PrepError as error:
    print(error)
"""


def test_a_hub_benchmark_is_its_test_split_at_a_recorded_commit(tmp_path):
    splits = {
        "org/tested": {"train": ITEMS[0], "test": ITEMS[1]},
        "org/single": {"validation": ITEMS[2]},
        "org/unclear": {"train": ITEMS[0], "validation": ITEMS[1]},
    }
    with HubServer(tmp_path / "hub") as hub:
        for repository, items in splits.items():
            folder = hub.commit(repository)
            for split, item in items.items():
                write_parquet(folder / f"{split}.parquet", [item])
            listed = [{"split": split, "path": f"{split}.parquet"} for split in items]
            card = {"configs": [{"config_name": "default", "data_files": listed}]}
            (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
        home = tmp_path / "home"
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
        env |= {"HF_TOKEN": "", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(
            [sys.executable, "-c", ON_HUB], env=os.environ | env, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    assert "org/unclear has no split 'test'. Set its `split` to one of: train, validation." in done.stdout
    assert removed() == [(1, "org/tested", 0), (3, "org/single", 0)]
    (manifest,) = manifests_in(Path("out"))
    commits = [each.version for each in manifest.inputs if each.role == "hub"]
    assert commits == [hub.heads["org/tested"], hub.heads["org/single"]]
    assert [file.name for file in recorded_dataset(manifest).files] == ["corpus.parquet"]  # with the hub gone


OPENING = (
    "Read the following question carefully and answer with the single best option, without any explanation."
)


def held(items, documents, **keys):
    """The documents that `clean` removes, each with its item."""
    write_jsonl(Path("b.jsonl"), items)
    write_parquet(Path("corpus.parquet"), documents)
    [manifest] = clean(against="b.jsonl", **keys)
    rows = pq.read_table("out/removed").to_pylist()
    return {row["row"]: row["item"] for row in rows}, manifest.stats["benchmarks"][0]


@pytest.mark.parametrize("count", [2, 5, 200])
def test_an_instruction_that_items_share_neither_makes_a_match_nor_hides_one(count):
    questions = [" ".join(f"q{item}w{n}" for n in range(10)) for item in range(count)]
    documents = [OPENING, f"{OPENING} Which river flows through Vienna?", f"Quiz. {questions[1]}"]
    documents.append(f"{OPENING} {' '.join(questions[1].split()[:6])} and something else")
    assert held([{"question": f"{OPENING} {each}"} for each in questions], documents)[0] == {2: 1}


def test_few_own_words_must_all_be_there_with_the_instruction_or_the_answer():
    items = [{"question": f"{OPENING} What is {n} times {n + 3}?", "answer": n * (n + 3)} for n in range(100)]
    documents = [f"{OPENING} What is 7 times {n}?" for n in (10, 99)]
    documents += ["What is 7 times 10?", "What is 7 times 10? It is 70."]
    assert held(items, documents)[0] == {0: 7, 3: 7}


def test_a_passage_with_a_few_questions_and_an_item_that_is_repeated_are_no_boilerplate():
    passages = [" ".join(f"p{item}w{n}" for n in range(40)) for item in range(30)]
    items = [{"text": f"{passage} Question {n}?"} for passage in passages for n in range(4)]
    items += [{"text": f"{ITEMS[0]} {ITEMS[1]}", "solution": f"Attempt {n}."} for n in range(20)]
    found, stats = held(items, [passages[2], f"{ITEMS[0]} {ITEMS[1]}"[:-30]])
    assert (found, stats["found"]) == ({0: 8, 1: 120}, 24)


def test_an_instruction_that_only_a_few_items_have_is_boilerplate_and_their_passage_is_not():
    instruction, passage = (
        " ".join(f"{name}{n}" for n in range(size)) for name, size in [("i", 30), ("p", 80)]
    )
    questions = [" ".join(f"q{item}w{n}" for n in range(10)) for item in range(100)]
    texts = [
        f"{start} {each}" for start, each in zip([instruction] * 2 + [passage] * 4, questions, strict=False)
    ]
    documents = [instruction, f"{instruction} Who knows?", questions[1], passage]
    assert held([{"text": text} for text in texts + questions[6:]], documents)[0] == {2: 1, 3: 2}


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": ITEMS[0]}]])
def test_a_short_chat_is_found_with_its_reply(system):
    pairs = [("Who wrote the Hobbit?", "Tolkien"), ("Which river is longest?", "The Nile")]
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs]
    documents = ["Q: Which river is longest? A: The Nile.", "Who wrote the Hobbit? Nobody knows."]
    found, stats = held([{"messages": system + chat} for chat in chats], documents)
    assert (found, stats["too_short"]) == ({0: 1}, 0)


CITIES = ["Cusco", "Lima city", "Quito"]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"answer": "Lima city"}, []),
        ({"answer": "Lima city"}, ["question", "answer"]),
        ({"reply": "Lima city"}, ["question", "reply"]),
        ({"answers": ["Ciudad de los Reyes", "Lima city"], "incorrect_answers": ["Quito"]}, []),
        ({"answer": {"value": "Reyes", "aliases": ["Lima city"], "type": "entity"}}, []),
        ({"choices": CITIES, "answer": 1}, []),
        ({"choices": {"text": CITIES, "label": ["A", "B", "C"]}, "answerKey": "B"}, []),
        ({**dict(zip("ABC", CITIES, strict=True)), "target": "(B)"}, []),
        ({"options": CITIES}, []),
    ],
)
def test_a_short_item_is_found_with_its_answer(row, columns):
    documents = [
        "What is the capital of Peru? Lima city.",
        "Q: what is the CAPITAL of Peru\nA: I believe that it is, and has long been, Lima city.",
        "What is the capital of Peru? Nobody knows.",
        "What is the capital of Peru? Quito.",
        "Lima city is large. What is the capital of Chile? Not Lima city.",
        "What is the capital of Peru?" + " And more." * 60 + " Lima city",
        "What is the capital of",
        "Peru? Lima city",
    ]
    found, stats = held(
        [{"question": "What is the capital of Peru?", **row}], documents, against_columns=columns
    )
    assert (found, stats["found"], stats["too_short"]) == ({0: 0, 1: 0}, 1, 0)


def test_a_stem_that_many_questions_share_is_found_only_with_an_answer():
    stem = "Which of the following statements about cells is true?"
    items = [{"question": stem, "choices": [f"Cells {n} divide", "None"], "answer": 0} for n in range(20)]
    items.append({"question": "Why?", "choices": ["So"], "answer": 0})
    found, stats = held(items, [f"{stem} A. They sing. B. None", f"{stem} A. None B. Cells 7 divide"])
    assert (found, stats["too_short"]) == ({1: 7}, 1)
