"""Each column beside a chat is used, known not to matter, or refused. The layouts are those of public datasets."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.chat.turns import BadChat
from prep.stores.files import Input
from prep.text.batch import ReadOptions
from prep.text.corpus import Corpus
from prep.text.readers import json as json_reader
from prep.text.records import SURROGATE, record_json
from prep.text.source import SourceFile
from tests.chat.models import TOOLS, alternating, load, save_model, shown, stretches, template, turn

ASKED, SAID = "Which river flows through Vienna?", "The Danube flows through it."
PASSAGE = "Vienna lies on the Danube, east of the Alps."
CHAT, WRONG = alternating(ASKED, SAID), alternating(ASKED, "It is the Rhine, I think.")
SHAREGPT = [{"from": "human", "value": ASKED}, {"from": "gpt", "value": SAID}]
PLAIN = f"<bos><user>{ASKED}<end><assistant>«{SAID}<end>»"
WITH_PASSAGE = PLAIN.replace("?<end>", f"?\n\n{PASSAGE}<end>")
WITH_SYSTEM = PLAIN.replace("<bos>", "<bos><system>Be brief.<end>")
WITH_REASONING = PLAIN.replace("«", f"«<think>\n{PASSAGE}\n</think>\n\n")
ALPACA = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.\n\n"
    f"### Instruction:\n{ASKED}\n\n### Input:\n{PASSAGE}\n\n### Response:\n{SAID}"
)
SCORES = {"prompt_id": "9f" * 32, "score_chosen": 8.5, "score_rejected": 3.0}
PUBLIC = {
    "alpaca": ({"instruction": ASKED, "input": PASSAGE, "output": SAID, "text": ALPACA}, WITH_PASSAGE),
    "code alpaca": ({"instruction": ASKED, "input": PASSAGE, "output": SAID, "prompt": ALPACA}, WITH_PASSAGE),
    "dolly": (
        {"instruction": ASKED, "context": PASSAGE, "response": SAID, "category": "closed_qa"},
        WITH_PASSAGE,
    ),
    "openorca": (
        {"id": "niv.24", "system_prompt": "Be brief.", "question": ASKED, "response": SAID},
        WITH_SYSTEM,
    ),
    "openhermes": (
        {
            "conversations": [each | {"weight": None} for each in SHAREGPT],
            "custom_instruction": False,
            "topic": "The rivers and lakes of central Europe",
            "title": "Which rivers are there in Austria?",
            "avatarUrl": "https://example.org/u/1.png",
            "hash": [3, 1],
            "source": "CamelAI",
            "system_prompt": None,
            "views": 12,
        },
        PLAIN,
    ),
    "ultrachat": ({"prompt": ASKED.lower() + " ", "prompt_id": "9f" * 32, "messages": CHAT}, PLAIN),
    "no_robots": ({"prompt": ASKED, "messages": CHAT, "category": "Open QA"}, PLAIN),
    "tulu": (
        {"id": "oasst1_5", "messages": CHAT, "constraints": ["length constraints:number of words"]},
        PLAIN,
    ),
    "smoltalk": (
        {"messages": CHAT, "full_topic": "Travel/Rivers/Boat trips in the summer", "quality": "good"},
        PLAIN,
    ),
    "sharegpt": (
        {"id": "x_0", "conversations": [SHAREGPT[0] | {"text": ASKED}, SHAREGPT[1] | {"from": "chatgpt"}]},
        PLAIN,
    ),
    "ultrafeedback": (
        {"prompt": ASKED, "chosen": CHAT, "rejected": WRONG, "messages": CHAT, **SCORES},
        PLAIN,
    ),
    "implicit prompt": ({"prompt": ASKED, "chosen": CHAT, "rejected": WRONG}, PLAIN),
    "orca pairs": (
        {"system": "Be brief.", "question": ASKED, "chosen": SAID, "rejected": "Rhine"},
        WITH_SYSTEM,
    ),
    "capybara": ({"source": "General-Instruct", "conversation": [{"input": ASKED, "output": SAID}]}, PLAIN),
    "numinamath": ({"source": "cn_k12", "problem": ASKED, "solution": SAID, "messages": CHAT}, PLAIN),
    "numinamath 1.5": (
        {
            "problem": ASKED,
            "solution": SAID,
            "answer": "x = 1 or x = 2",
            "problem_is_valid": "More than one problem",
        },
        PLAIN,
    ),
    "metamath": (
        {"type": "GSM_AnsAug", "query": ASKED, "original_question": PASSAGE, "response": SAID},
        PLAIN,
    ),
    "gsm8k": ({"question": ASKED, "answer": SAID}, PLAIN),
    "aya": ({"inputs": ASKED, "targets": SAID, "language": "English", "language_code": "eng"}, PLAIN),
    "nemotron": (
        {"input": CHAT[:1], "output": SAID, "reasoning": "off", "system_prompt": "Be brief."},
        WITH_SYSTEM,
    ),
    "lmsys": (
        {"conversation": CHAT, "openai_moderation": [{"flagged": False}], "model": "vicuna-13b"},
        PLAIN,
    ),
    "hh-rlhf": (
        {
            "chosen": f"\n\nHuman: {ASKED}\n\nAssistant: {SAID}",
            "rejected": f"\n\nHuman: {ASKED}\n\nAssistant: The Rhine.",
        },
        PLAIN,
    ),
    "llama-factory pairs": (
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "Po"}},
        PLAIN,
    ),
    "ms-swift pairs": ({"messages": CHAT, "rejected_response": "It is the Rhine, I think."}, PLAIN),
    "openr1": (
        {
            "problem": ASKED,
            "solution": PASSAGE,
            "generations": [SAID, "It is the Rhine, I think."],
            "correctness_math_verify": [True, False],
            "messages": CHAT,
        },
        PLAIN,
    ),
    "openmathreasoning": ({"problem": ASKED, "generated_solution": SAID, "expected_answer": PASSAGE}, PLAIN),
    "magpie": (
        {
            "gen_input_configs": {"top_p": 1.0, "input_generator": "Llama-3"},
            "conversations": SHAREGPT,
            "intent": "The user wants the name of a river.",
            "knowledge": "It takes some geography.",
            "quality_explanation": "The query is clear.",
        },
        PLAIN,
    ),
    "magicoder": ({"seed": PASSAGE, "openai_fingerprint": "fp_1", "problem": ASKED, "solution": SAID}, PLAIN),
    "medical-o1": ({"Question": ASKED, "Complex_CoT": PASSAGE, "Response": SAID}, WITH_REASONING),
    "dolphin-r1": ({"messages": CHAT[:1], "reasoning": PASSAGE, "answer": SAID}, WITH_REASONING),
    "counseling": ({"Context": ASKED, "Response": SAID}, PLAIN),
    "context": ({"prompt": ASKED, "context": PASSAGE, "response": SAID}, WITH_PASSAGE),
    "filled in": ({"prompt": f"{ASKED}\n\n{PASSAGE}", "context": PASSAGE, "response": SAID}, WITH_PASSAGE),
}


@pytest.fixture
def encoder():
    return load(save_model(template()))


def read(encoder, rows, suffix="jsonl", **options):
    """Write rows to a file, and return each one's first sample or its error."""
    path = Path(f"rows.{suffix}").absolute()
    table = [{name: row.get(name) for each in rows for name in each} for row in rows]
    if suffix == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(table), path)
    else:
        with path.open("w", newline="") as file:
            cells = [
                [json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()] for row in table
            ]
            csv.writer(file).writerows([table[0], *cells])
    [batch] = Corpus([SourceFile(Input.of_file(path))], ReadOptions(chats=True, **options)).read(1)
    assert not batch.faults
    return [
        str(row)
        if isinstance(row, BadChat)
        else "".join(
            f"«{t}»" if on else t for each in row.samples for t, on in stretches(encoder.decode, *each)
        )
        for row in encoder.encode(batch.texts.to_pylist(), True)
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_public_datasets_need_no_key(encoder, suffix):
    for name, (row, sample) in PUBLIC.items():
        if suffix != "csv" or name not in (
            "capybara",
            "lmsys",
        ):  # a CSV's header does not say what its lists hold
            assert read(encoder, [row], suffix) == [sample], name


def test_each_row_of_a_file_has_its_own_layout(encoder):
    rows, samples = zip(*PUBLIC.values(), strict=True)
    assert read(encoder, rows) == list(samples)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_a_column_of_text_or_turns_is_refused_until_it_is_ignored(encoder, suffix):
    for column in (
        {"notes": PASSAGE},
        {"preamble": "Be brief."},
        {"context": "soup"},
        {"source": PASSAGE},
        {"choices": ["Rhine", "Po"]},
        {"options": [3, 4]},
        {"options": {"A": "Rhine", "B": "Po"}},
        {"option_a": "Rhine"},
        {"headline": "Rhine Floods Cologne"},
        {"persona": "A grumpy pirate"},
        {"knowledge": PASSAGE},
        {"image_id": 7},
        {"earlier": alternating("Hey", "Ho")},
        {"tool_defs": [{"name": "forecast", "parameters": {"type": "object"}}]},
        {"metadata": {"passage": PASSAGE}},
        {"documents": [{"text": PASSAGE}]},
        {"text": f"{PASSAGE * 20} {ASKED} {SAID}"},
        {"背景": "维也纳位于多瑙河畔，阿尔卑斯山以东"},
        {"images": ["a.png"]},
        {"file_name": "cats/1.jpg"},
    ):
        [name], row = column, {"messages": CHAT} | column
        assert read(encoder, [row], suffix)[0].endswith(
            (f"dataset.ignore={name}", f"={name} to leave it out")
        )
        assert read(encoder, [row], suffix, ignore=(name,)) == [PLAIN]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_ids_labels_and_scores_pass(encoder, suffix):
    row = {
        "messages": CHAT,
        "key": "3f2b8c1e-9a4d-4e6f-8b7a-1c2d3e4f5a6b",
        "page": "https://example.org/a?b=c",
        "when": "Mon, 3 Jan 2022 10:15:00 GMT",
        "bucket": "Science and Technology News",
        "task": "answer a question about geography",
        "scores": [0.5, 0.25, 0.125, 1.0],
        "tags": ["rivers", "central europe"],
        "has_image": False,
        "video_id": "dQw4w9",
        "options": {"temperature": 0.5, "seed": 7},
        "meta": {"license": "Free to use for any purpose.", "lang": "en"},
    }
    assert read(encoder, [row], suffix) == [PLAIN]


def test_the_answers_beside_a_query_and_tools_are_calls():
    encoder = load(save_model(template()))
    call = {"name": TOOLS[0]["function"]["name"], "arguments": {"city": "Vienna"}}
    chat = [CHAT[0], {"role": "function_call", "content": json.dumps([call])}]
    row = {"query": ASKED, "answers": json.dumps([call]), "tools": json.dumps(TOOLS)}
    assert read(encoder, [row]) == shown(encoder, {"messages": chat, "tools": TOOLS})


def test_half_of_a_pair_is_not_trained_on_as_plain_text(encoder):
    for name in "instruction", "output", "system":
        row = {"text": SAID, name: ASKED}
        assert f"dataset.ignore={name} " in read(encoder, [row])[0]
        assert SAID in read(encoder, [row], ignore=(name,))[0]
    for row in {"prompt": ASKED, "seed_data": "wikihow"}, {"title": ASKED, "question": "q17"}:
        assert SAID in read(encoder, [{"text": SAID} | row])[0]
    assert (
        "`source`"
        in read(encoder, [{"prompt": "Translate.", "source": "the cat sat down", "target": "x"}])[0]
    )


def test_an_instruction_may_name_an_image_or_ask_for_a_chat(encoder):
    row = {"instruction": "Do.", "input": "cat.png", "output": json.dumps(CHAT)}
    assert shown(encoder, row) == [f"<bos><user>Do.\n\ncat.png<end><assistant>«{json.dumps(CHAT)}<end>»"]


def test_images_are_refused_beside_any_kind_of_row(encoder):
    for row in (
        {"text": "A cat."},
        {"input_ids": [1, 2], "labels": [1, 2]},
        {"prompt": "a", "completion": "b"},
    ):
        for media in {"image": {"bytes": b"\xff\xd8", "path": None}}, {"pixel_values": [[0.5]]}:
            assert "images, audio or video" in read(encoder, [row | media], "parquet")[0]


def test_ignore_leaves_out_a_column_that_would_be_read_and_a_field_of_turns(encoder):
    assert read(encoder, [PUBLIC["dolly"][0]], ignore=("Context",)) == [PLAIN]
    row = {"messages": [each | {"sender": "bob"} for each in CHAT]}
    assert read(encoder, [row], ignore=("messages.sender",)) == [PLAIN]


def test_the_neighbours_of_a_nested_chat_are_its_columns(encoder):
    row = {"data": {"turns": CHAT, "system": "Be brief.", "notes": PASSAGE}}
    assert "`notes`" in read(encoder, [row], column="data.turns")[0]
    assert read(encoder, [row], "parquet", column="data.turns", ignore=("data.notes",)) == [WITH_SYSTEM]


@pytest.mark.parametrize("history", [[["a", "b"]], alternating("a", "b"), [{"user": "a", "assistant": "b"}]])
def test_history_comes_before_the_request(encoder, history):
    rows = [
        {"prompt": ASKED, "response": SAID, "history": history},
        {"query": ASKED, "response": SAID, "history": history},
    ]
    assert read(encoder, rows) == [
        PLAIN.replace("<bos>", f"<bos><user>a<end><assistant>{reply}") for reply in ("b<end>", "«b<end>»")
    ]


def test_a_row_without_its_reply_is_bad_and_one_with_an_empty_reply_gives_nothing(encoder):
    rows = [PUBLIC["gsm8k"][0], {"question": ASKED}, {"question": ASKED, "answer": ""}]
    _, lone, empty = read(encoder, rows)
    assert "is missing" in lone and empty == ""


def test_columns_set_the_variables_that_the_template_has():
    head = "{{ 'OFF' if enable_thinking is false }}{% for d in documents or [] %}[{{ d.text }}]{% endfor %}"
    encoder = load(save_model(template(head=head)))
    row = {"messages": CHAT, "enable_thinking": False, "documents": [{"title": "Vienna", "text": PASSAGE}]}
    for suffix in "jsonl", "parquet", "csv":
        assert read(encoder, [row], suffix) == [PLAIN.replace("<bos>", f"<bos>OFF[{PASSAGE}]")]
    with pytest.raises(BadChat, match="does not print the row's `custom_instructions`"):
        shown(encoder, {"messages": CHAT, "chat_template_kwargs": {"custom_instructions": "Be brief."}})


def test_a_prompt_that_has_been_through_a_template_takes_no_more_columns(encoder):
    row = {"prompt": f"<bos><user>{ASKED}<end><assistant>", "completion": SAID}
    assert shown(encoder, row) == [PLAIN]
    for more in {"context": PASSAGE}, {"notes": PASSAGE}, {"tools": TOOLS}:
        with pytest.raises(BadChat, match=r"dataset\.ignore"):
            shown(encoder, row | more)


def test_the_template_of_a_processor_is_used():
    folder = save_model(None)
    Path(folder, "chat_template.json").write_text(json.dumps({"chat_template": template()}))
    assert shown(load(folder), {"prompt": ASKED, "completion": SAID}) == [PLAIN]
    assert shown(load(folder), [turn("system", "Be brief."), *CHAT]) == [WITH_SYSTEM]


_TEXTS = st.text(st.characters() | st.sampled_from('"\\/\b\f\n\r\t\0\x1f\x7f\u2028,: '), max_size=8)
_TURNS = st.lists(st.dictionaries(_TEXTS, _TEXTS | st.floats() | st.integers(), max_size=2), max_size=2)


@given(st.dictionaries(st.sampled_from(["chat", "text"]), _TEXTS | _TURNS))
def test_a_record_is_written_as_pythons_json_writes_it(record):
    assert record_json(record) == SURROGATE.sub("\ufffd", json.dumps(record, ensure_ascii=False))


LONG = 'Say "é"\\ \n\t🙂\x01 \ud83d and more. ' * 20


@pytest.mark.parametrize(
    "row, is_shortened",
    [
        ({"messages": alternating(LONG, f"\n{LONG}"), "id": 3}, True),
        ({"text": LONG}, True),
        ({"text": json.dumps(alternating(LONG, LONG))}, False),
        ({"chosen": f"\n\nHuman: {LONG}\n\nAssistant: Yes"}, False),
        ({"messages": alternating(LONG, SAID), "prompt": LONG}, False),
        ({"messages": alternating(LONG, SAID), "notes": LONG[:30] + PASSAGE}, False),
    ],
)
def test_a_record_is_the_same_if_its_long_strings_are_parsed_apart(row, is_shortened, monkeypatch):
    Path("a.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    corpus = Corpus([SourceFile(Input.of_file("a.jsonl"))], ReadOptions(chats=True))
    [whole] = corpus.read(1)
    sizes, decode = [], json_reader._decode_whole
    monkeypatch.setattr(
        json_reader, "_decode_whole", lambda *each: sizes.append(len(each[3])) or decode(*each)
    )
    monkeypatch.setattr(json_reader, "LONG_FRAME", 0)
    monkeypatch.setattr(json_reader, "LONG_STRING", 200)
    [apart] = corpus.read(1)
    assert apart.texts.to_pylist() == whole.texts.to_pylist() and len(whole.texts) == 2
    assert (sizes[-1] < 2 * len(LONG)) == is_shortened
