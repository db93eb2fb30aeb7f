"""Chats in any form are cleaned as chats, and sft reads the result as it reads the source."""

import json
import random
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from prep.core.errors import InputError
from prep.core.processes import Pool
from tests.cleaning.made import clean, duplicates, kept, page
from tests.corpora import write_jsonl
from tests.sft_made import chat, output_bytes, sft, trl_samples, write_inputs

SCHEMAS = {"b": {"min": 1}, "a": {"min": None}}, {"a": {"min": 1.5}, "b": {"min": 1}}
SYSTEM = {"role": "system", "content": "Be brief."}


def turns(number, **reply):
    first, second = chat(f"What is {number} and {number} in all?", "It depends.")["messages"]
    return [first, second | reply]


def called(number):
    return turns(number, tool_calls=[{"function": {"name": "f", "arguments": SCHEMAS[number]}}])


@pytest.mark.parametrize(
    "row, column",
    [
        (lambda n: {"messages": turns(n), "tools": [{"name": "f", "input_schema": SCHEMAS[n]}]}, None),
        (lambda n: {"messages": turns(n, content=[SCHEMAS[n]])}, None),
        (lambda n: {"id": "x", "dialog": called(n)}, None),
        (lambda n: {"text": "x", "data": {"messages": called(n), "id": n}}, "data.messages"),
        (lambda n: {"chosen": turns(n), "rejected": turns(9)}, "chosen"),
        (lambda n: {"prompt": turns(n)[:1], "chosen": turns(n)[1], "system": SYSTEM}, None),
    ],
)
def test_sft_finds_the_same_chats_without_being_told_the_column(row, column):
    write_inputs([row(0), row(1)])
    clean("chats.jsonl", "once", dedup="near", dataset={"column": column})
    clean("once", "twice", dedup="near")
    sft("direct", dataset={"path": "chats.jsonl", "column": column}), sft("after", "twice")
    assert output_bytes("after") == output_bytes("direct")


@pytest.mark.parametrize(
    "name, write, column",
    [("dialog", json.dumps, None), ("dialog", repr, "dialog"), ("messages", repr, None)],
)
def test_chats_stored_as_strings_are_compared_without_their_system_prompt(name, write, column):
    system = {"role": "system", "content": page(random.Random(0), 300)}
    write_jsonl("in/a.jsonl", [{name: write([system, *turns(n)])} for n in (1, 2, 1)])
    clean(dedup="near", dataset={"column": column})
    assert duplicates() == {2: 0}


LONG = page(random.Random(1), 200)
VARIANTS = {
    "history": lambda n: {"prompt": LONG, "response": "Yes.", "history": [["Where?", f"In room {n}."]]},
    "context": lambda n: {"prompt": LONG, "response": "Yes.", "context": f"Review {n}: the soup was good."},
    "unused text": lambda n: chat(LONG, "Yes.") | {"notes": f"It is about review {n} of the soup."},
    "images": lambda n: chat(LONG, "Yes.") | {"images": [f"{n}.jpg"]},
    "image part": lambda n: chat(
        [{"type": "text", "text": LONG}, {"type": "image", "url": f"{n}.jpg"}], "Yes."
    ),
    "rejected": lambda n: {"chosen": turns(0, content=LONG), "rejected": turns(0, content=f"No {n}.")},
    "chosen": lambda n: {"prompt": LONG, "chosen": f"Yes {n}.", "rejected": "No."},
    "rejected that the prompt holds": lambda n: {
        "prompt": f"{LONG} 0 or 1?",
        "chosen": "No.",
        "rejected": f"{n}",
    },
    "rejected_response": lambda n: chat(LONG, "Yes.") | {"rejected_response": f"No{n}"},
    "short reply": lambda n: chat(LONG, ["Yes", "No"][n]),
    "reply beside a chat": lambda n: chat(LONG) | {"answer": ["Yes", "No"][n]},
    "image id": lambda n: {"question": LONG, "answer": "Yes.", "image_id": n},
    "image folder": lambda n: {"text": LONG, "file_name": f"{n}.png"},
    "question beside text": lambda n: {"text": LONG, "question": f"Who is {n}?", "answer": "A number."},
    "label": lambda n: {"prompt": LONG, "completion": "Yes.", "label": bool(n)},
    "prompts alone": lambda n: {"prompt": turns(n)[:1], "ability": "math"},
    "captions": lambda n: {"text": LONG, "image": f"{n}.jpg"},
    "chat beside text": lambda n: {"text": LONG} | chat(f"Who is {n}?", "A number."),
}


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_duplicates_are_equal_in_all_that_a_trainer_would_see_and_may_differ_in_ids(dedup):
    for name, row in VARIANTS.items():
        write_jsonl(
            "in/a.jsonl", [row(n) | {"id": at, "source": f"set {at}"} for at, n in enumerate([0, 1, 0])]
        )
        clean(out=name, dedup=dedup)
        assert duplicates(name) == {2: 0}, name


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_copies_of_a_chat_are_found_in_any_layout(dedup):
    asked, said = (turn["content"] for turn in turns(0))
    rows = [
        {"messages": turns(0)},
        {"messages": [dict(reversed(each.items())) | {"weight": None} for each in turns(0)]},
        {"messages": [each | {"id": "m1", "timestamp": "2024-01-01"} for each in turns(0)]},
        {"messages": json.dumps(turns(0))},
        {"conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": said}]},
        {"instruction": asked, "input": "", "output": said},
    ]
    write_jsonl("in/a.jsonl", rows)
    clean(dedup=dedup)
    assert duplicates() == dict.fromkeys(range(1, len(rows)), 0)


def test_documents_with_a_question_and_an_answer_are_cleaned_as_text():
    rows = [{"text": f"{LONG} {n}", "question": "Who is it?", "answer": "Ann."} for n in range(2)]
    write_jsonl("in/a.jsonl", [row | {"file_name": f"{n}.html"} for n, row in enumerate(rows)])
    clean(dedup="near")
    assert duplicates() == {1: 0}
    clean(out="edited", filters="c4")


def test_chats_that_follow_many_plain_texts_are_compared():
    write_jsonl("in/a.jsonl", [{"messages": turns(0)}, {"text": "A note."}])
    clean(out="once")
    mixed = pq.read_table("once/kept").replace_schema_metadata().take([1] * 150 + [0, 0])
    pq.write_table(mixed, "mixed.parquet")
    clean("mixed.parquet", dedup="exact")
    assert duplicates()[151] == 150


def test_near_duplicates_with_the_same_image_are_removed_and_an_ignored_column_is_not_compared():
    rows = [
        chat(f"{LONG} {n}", "Yes.") | {"images": [image]}
        for n, image in enumerate(["a.jpg", "b.jpg", "a.jpg"])
    ]
    write_jsonl("in/a.jsonl", rows)
    clean(dedup="near"), clean(out="blind", dedup="near", dataset={"ignore": "images"})
    assert (duplicates(), duplicates("blind")) == ({2: 0}, {1: 0, 2: 0})
    assert kept("blind")[0]["images"] == ["a.jpg"]


@pytest.mark.parametrize(
    "item",
    [{"name": "Ann", "role": "editor"}, {"from": "a@b.c", "content": "Hi"}, {"input": "1", "output": "2"}],
)
def test_a_list_of_other_records_is_no_chat(item):
    rows = [{"text": page(random.Random(n % 2)), "others": [item | {"n": n}]} for n in range(3)]
    write_jsonl("in/a.jsonl", rows)
    assert clean(dedup="exact").stats["text_bytes"] == len(rows[0]["text"] + rows[1]["text"])
    assert duplicates() == {2: 0}


def test_sft_reads_every_kept_row_whatever_layouts_were_mixed():
    layouts = [
        lambda asked, said: {"instruction": asked, "input": "", "output": said},
        chat,
        lambda asked, said: {"messages": [{"from": "human", "value": asked}, {"from": "gpt", "value": said}]},
        lambda asked, said: {"messages": json.dumps(chat(asked, said)["messages"])},
        lambda asked, said: {"prompt": asked, "completion": said},
        lambda asked, said: {
            "prompt": chat(asked)["messages"],
            "completion": chat(asked, said)["messages"][1:],
        },
        lambda asked, said: {"id": "x", "dialog": chat(asked, said)["messages"]},
        lambda asked, said: {"conversation": [{"input": asked, "output": said}]},
        lambda asked, said: {"Question": asked, "Answer": said},
    ]
    write_inputs([chat(f"q{n}", f"a{n}") for n in range(len(layouts))])
    sft("direct")
    for first in 0, 1, 6:
        for n, layout in enumerate(layouts):
            write_jsonl(f"in{first}/{(n - first) % len(layouts)}.jsonl", [layout(f"q{n}", f"a{n}")])
        clean(f"in{first}", f"cleaned{first}", dedup="exact"), sft(f"out{first}", f"cleaned{first}")
        assert sorted(trl_samples(f"out{first}/train")) == sorted(trl_samples("direct/train"))


def test_plain_text_among_chats_is_refused():
    write_jsonl("in/b.jsonl", [{"messages": turns(0)}])
    Path("in/a.txt").write_text("A note.")
    with pytest.raises(InputError, match=r"a.txt is plain text"):
        clean(dedup="near")


def test_token_ids_cannot_be_checked_against_a_benchmark():
    write_jsonl("in/a.jsonl", [{"input_ids": [1, 2], "labels": [1, 2]}])
    with pytest.raises(InputError, match="token ids"):
        clean(against=str(write_jsonl("quiz.jsonl", [page(random.Random(0))])))


def test_chats_that_are_read_in_child_processes_give_the_same_files(monkeypatch):
    monkeypatch.setattr("prep.text.readers.framing.BATCH_BYTES", 2000)
    write_jsonl("chats.jsonl", [{"messages": turns(n % 40), "id": n} for n in range(60)])
    functions, call = set(), Pool.call
    monkeypatch.setattr(Pool, "call", lambda *given: functions.add(given[1].__module__) or call(*given))
    clean("chats.jsonl", "one", dedup="near", workers=1)
    assert not functions
    clean("chats.jsonl", "two", dedup="near", workers=2)
    assert functions
    assert [row["id"] for row in kept("two")] == list(range(40))
    assert kept("two") == kept("one")
