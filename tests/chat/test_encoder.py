import json
import random
import re

import pytest

from prep.chat.template import Template
from prep.chat.turns import BadChat
from prep.core.errors import SettingsError
from tests.chat.models import (
    CALL,
    TOOLS,
    alternating,
    encode,
    load,
    random_chat,
    save_model,
    shown,
    shown_or_refused,
    template,
    turn,
    without_shortcuts,
)

CHAT = alternating("Grüß 🙂", "Hi.", "Again?", "Yes.")
THINKING = [each | {"reasoning": f"R{at}"} if at % 2 else each for at, each in enumerate(CHAT)]
CALLING = [CHAT[0], turn("assistant", "", tool_calls=[CALL]), turn("tool", "2"), CHAT[3]]
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{{ m.content }}"
ONE = "<bos><user>Grüß 🙂<end><assistant>«Hi.<end>»<user>Again?<end><assistant>«Yes.<end>»"
MOVES_SYSTEM = template(
    "{% if loop.last and m.role == 'user' %}[{{ messages[0].content }}]{% endif %}{{ m.content }}"
).replace("m in messages", "m in messages if m.role != 'system'")


def thinks(when):
    return template(
        "{% if m.reasoning_content and (" + when + ") %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    )


def show(row, source=None, stops=("<end>",), **options):
    return shown(load(save_model(source or template(), stops), **options), row)


def test_a_chat_is_one_sample_whose_replies_end_at_their_stop_tokens():
    assert show(CHAT) == [ONE]
    assert show(CHAT[:2], template(close="<end>\n", tail="<eos>"), ["<eos>", "<end>"]) == [
        "<bos><user>Grüß 🙂<end>\n<assistant>«Hi.<end>»\n<eos>"
    ]


def test_a_draft_model_gets_each_turn_to_the_end_of_its_text():
    assert show(alternating(*"abcd"), template(close="<end>;"), per_turn=True)[0].endswith("«b<end>»")
    first, second = show(alternating(*"abcd"), template(close="<end>\t"), per_turn=True)
    assert first == "<bos><user>a<end>\t<assistant>«b<end>\t»" and second.endswith(
        "c<end>\t<assistant>«d<end>\t»"
    )


def test_train_on_and_weights_choose_the_turns():
    last_only = [ONE.replace("«Hi.<end>»", "Hi.<end>")]
    muted = [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]
    assert show(CHAT, train_on="last") == show(muted) == last_only
    assert show([*muted, turn("user", "Bye")], train_on="all") == [
        "«<bos><user>Grüß 🙂<end><assistant>»Hi.<end>«<user>Again?<end><assistant>Yes.<end><user>Bye<end>»"
    ]
    assert show(muted[:3]) == show(CHAT[1:2]) == []


def test_training_on_all_tokens_leaves_out_any_turn_that_is_context_only():
    chat = [turn("user", "user", weight=0), *alternating("", "a", "user", "b")[1:]]
    assert show(chat, train_on="all") == [
        "«<bos><user>»user<end>«<assistant>a<end><user>user<end><assistant>b<end>»"
    ]


@pytest.mark.parametrize("per_turn", [False, True])
def test_a_field_that_nothing_reads_is_refused_for_samples_as_for_sft(per_turn):
    for field in {"sender": "bob"}, {"note": "Two words"}, {"label": 0}, {"in_loss": False}:
        with pytest.raises(BadChat, match=f"neither prep nor .* dataset.ignore=COLUMN.{next(iter(field))}"):
            show([CHAT[0], CHAT[1] | field], per_turn=per_turn)


@pytest.mark.parametrize(
    "source",
    [
        template("{{ m.content if m.role != 'system' }}"),
        template(head="{{ raise_exception('No such role.') if messages[0].role == 'system' }}"),
    ],
)
def test_without_a_system_role_its_text_opens_the_first_user_turn(source):
    assert show([turn("system", "S"), *CHAT], source) == [ONE.replace("<user>G", "<user>S\n\nG")]
    assert "system prompt" in load(save_model(source)).choices()["in a turn's text"]


def test_calls_results_and_reasoning_take_the_form_that_the_template_reads():
    for body in (
        "{% for c in m.tool_calls %}{{ c.name }}{{ c.arguments | tojson }}{% endfor %}",
        "{% if m.function_call %}{{ m.function_call.name }}{{ m.function_call.arguments | tojson }}{% endif %}",
    ):
        source = template(body + "{{ m.content if m.role != 'tool' and m.role != 'ipython' }}")
        assert '«forecast{"city": "Oslo"}<end>»<observation>2' in show(CALLING, source)[0]
    assert show(THINKING[:2], thinks("true").replace("reasoning_content", "thought"))[0].endswith(
        "«(R1)Hi.<end>»"
    )


def test_a_call_in_free_text_needs_a_template_without_a_field_for_calls():
    chat = [CHAT[0], {"from": "function_call", "value": "add(a=1)"}]
    assert show(chat)[0].endswith("«add(a=1)<end>»")
    with pytest.raises(BadChat, match="tool call of turn 1"):
        show(chat, template(CALLS))


def test_empty_think_tags_do_not_switch_reasoning_on():
    source = thinks("enable_thinking").replace("<bos>", "<bos>{{ 'ON' if enable_thinking }}")
    assert "ON" in show(alternating("a", "<think>R</think>b"), source)[0]
    assert "ON" not in show(alternating("a", "<think>\n</think>b"), source)[0]


def test_tools_go_into_the_first_turn_where_the_template_has_no_variable_for_them():
    listed, reply = json.dumps([tool["function"] for tool in TOOLS]), "Grüß 🙂<end><assistant>«Hi.<end>»"
    row = {"messages": CHAT[:2], "tools": TOOLS}
    assert show(row) == [f"<bos><system>{listed}<end><user>{reply}"]
    assert show(row | {"system": "Be brief."}) == [f"<bos><system>Be brief.\n\n{listed}<end><user>{reply}"]
    no_system = template().replace("m in messages", "m in messages if m.role != 'system'")
    assert show(row, no_system) == [f"<bos><user>{listed}\n\n{reply}"]


def test_calls_are_trained_on_but_tools_and_results_are_not():
    [text] = show({"messages": CALLING, "tools": TOOLS}, template(CALLS, "{{ tools | tojson }}"))
    assert text.startswith(f"<bos>{json.dumps(TOOLS)}<user>")
    assert text.endswith('«forecast{"city": "Oslo"}<end>»<tool>2<end><assistant>«Yes.<end>»')
    assert '«forecast{"city": "Oslo"}<end>»' in show(CALLING, template(CALLS.replace(" | tojson", "")))[0]
    assert f"«{json.dumps(CALL['function'])}<end>»" in show(CALLING)[0]


def test_old_reasoning_is_kept_by_a_switch_or_by_one_sample_per_turn():
    both = ONE.replace("«H", "«(R1)H").replace("«Y", "«(R3)Y")
    for switch in "enable_thinking", "loop.last or preserve_thinking", "loop.last or clear_thinking is false":
        assert show(THINKING, thinks(switch)) == [both]
    assert load(save_model(thinks("show_cot"))).choices()["template switches"].startswith("show_cot=True")
    assert show(THINKING, thinks("loop.last")) == [
        both.partition("<user>Again")[0],
        both.replace("«(R1)Hi.<end>»", "Hi.<end>"),
    ]


def test_reasoning_moves_between_its_field_and_think_tags():
    assert show(THINKING[:2])[0].endswith("«<think>\nR1\n</think>\n\nHi.<end>»")
    assert show(alternating("a", "<think>R</think> b"), thinks("true"))[0].endswith("«(R)b<end>»")


def test_a_system_prompt_that_moves_to_the_last_turn_stays_where_the_model_will_see_it():
    assert show([turn("system", "S"), *alternating(*"abcd")], MOVES_SYSTEM) == [
        "<bos><user>[S]a<end><assistant>«b<end>»",
        "<bos><user>a<end><assistant>b<end><user>[S]c<end><assistant>«d<end>»",
    ]


def test_a_reply_that_the_template_leaves_open_gets_a_stop_token():
    assert show(CALLING, template(CALLS, close=""), ["<eos>", "<user>", "<tool>"]) == [
        '<bos><user>Grüß 🙂<assistant>«forecast{"city": "Oslo"}<tool>»2<assistant>«Yes.<user>»'
    ]
    assert show(CHAT, template(close="", tail="<assistant>"), ["<eos>", "<user>"]) == show(
        CHAT, template(close=""), ["<eos>", "<user>"]
    )
    assert [text.partition("«")[2] for text in show(CHAT, stops=["<eos>"])] == [
        "Hi.<end><eos>»",
        "Yes.<end><eos>»",
    ]


def test_the_mask_starts_where_the_reply_leaves_its_prompt():
    assert show(CHAT, template(prompt="Hmm")) == [ONE]
    assert show(CHAT[2:], template(" {{ m.content }}", prompt=" "))[0].endswith("<assistant>« Yes.<end>»")
    assert show(alternating("a", "<b>", "c", "<b>"), template(prompt="<think>"))[0].count("«<b><end>»") == 2


@pytest.mark.parametrize(
    ("row", "source", "cause"),
    [
        ({"messages": CHAT, "tools": TOOLS}, template(head="{{ tools | length }}"), "row's tools"),
        (
            CALLING,
            template(CALLS).replace("m in messages", "m in messages if m.role in 'user assistant'"),
            r"\(tool\) of turn 2",
        ),
        (
            [*CHAT[:2], turn("system", "s"), *CHAT[2:]],
            template("{{ m.content if m.role != 'system' }}"),
            r"\(system\) of turn 2",
        ),
        (
            [CHAT[0], CALLING[1] | {"tool_calls": [CALL] * 2}],
            template(CALLS.replace("_calls", "_calls[:1]")),
            "tool_calls",
        ),
        (
            [CHAT[0], CALLING[1] | {"content": "Wait."}],
            template(CALLS.replace("content", "content if not m.tool_calls")),
            "content of turn 1",
        ),
        (THINKING, template("{{ m.content.split('</think>')[-1] }}"), "reasoning of turn 1"),
        # In these three, the dropped text also stands elsewhere.
        (
            {"messages": alternating("The forecast?", "No."), "tools": TOOLS},
            template(head="{{ tools | length }}"),
            "row's tools",
        ),
        (
            [CHAT[0], CALLING[1] | {"content": "I want the forecast for the city of Oslo."}],
            template(CALLS.replace("m.tool_calls", "m.tool_calls if not m.content")),
            "tool_calls of turn 1",
        ),
        (
            [CHAT[0], turn("assistant", "It is 4.", reasoning="4")],
            template("{{ m.content.split('</think>')[-1] }}"),
            "reasoning of turn 1",
        ),
        (
            [CHAT[0], CHAT[1] | {"name2": "Two words"}],
            template("{{ m.content }}{{ x.name2 if x }}"),
            "`name2`",
        ),
        ([CHAT[0], CHAT[1] | {"critique": "Bad."}], template(), "`critique`"),
        (CHAT, template("{{ raise_exception('roles must alternate') }}"), "roles must alternate"),
        (CHAT, template("{{ m.content }}{{ m.update(a=1) }}"), "unsafe"),
        (CHAT, template("{{ m.content }}{{ m.__class__.__name__ }}"), "unsafe"),
    ],
)
def test_what_a_template_drops_or_refuses_is_named(row, source, cause):
    with pytest.raises(BadChat, match=cause):
        show(row, source)


def test_a_template_has_the_tools_of_transformers_and_a_fixed_date():
    head = "{{ strftime_now('%d %b %Y') }}"
    head += "{% for n in [1, 2] %}{{ {'<': 'é'} | tojson }}{% break %}{% endfor %}{{ mood }}"
    source = template("{% generation %}{{ m.content }}{{ m.note }}{% endgeneration %}", head)
    row = {"messages": [CHAT[2], CHAT[3] | {"note": "!"}], "chat_template_kwargs": {"mood": "calm"}}
    assert show(row, source) == ['<bos>01 Jan 2025{"<": "é"}calm<user>Again?<end><assistant>«Yes.!<end>»']
    with pytest.raises(SettingsError, match="not valid Jinja"):
        show(CHAT, template("{% if %}"))


def test_text_needs_no_template():
    encoder = load(save_model(None))
    assert shown(encoder, {"prompt": "a:", "completion": "b"}) == ["a:«b<end>»"]
    assert shown(encoder, {"text": "a"}) == ["«a<end>»"]
    assert show({"prompt": "<bos><user>a<end><assistant>", "completion": "b"}) == show(
        {"prompt": "a", "completion": "b"}
    )
    assert show({"prompt": "Is <eos> a token?", "completion": "b"})[0].startswith("<bos><user>Is")
    with pytest.raises(SettingsError, match="no chat template"):
        encode(encoder, CHAT)
    with pytest.raises(BadChat, match="outside the model's"):
        encode(encoder, {"input_ids": [9999], "loss_mask": [1]})


@pytest.mark.parametrize(
    ("source", "stops"),
    [
        (template("{{ m.content | trim }}", close="<end>\n"), ["<end>"]),
        (template(close=""), ["<eos>", "<user>"]),
        (
            template(close="{{ '<eos>' if loop.last and m.role == 'assistant' else '<end>' }}"),
            ["<eos>", "<end>"],
        ),
        (template(prompt="<think>"), ["<end>"]),
        (thinks("loop.last"), ["<end>"]),
        (MOVES_SYSTEM, ["<end>"]),
        (template(close="<end>{{ '(old)' if loop.revindex > 10 }}"), ["<end>"]),
    ],
)
def test_shapes_and_trials_give_the_samples_of_rendering_every_prefix(source, stops, monkeypatch):
    rng, encoder = random.Random(0), load(save_model(source, stops))
    chats = [random_chat(rng, 7, ["<assistant>", "<end><assistant>a<end>", "é{0}"]) for _ in range(60)]
    quickly = [shown_or_refused(encoder, chat) for chat in chats]
    assert sum(isinstance(each, list) for each in quickly) > 10
    without_shortcuts(monkeypatch)
    assert [shown_or_refused(encoder, chat) for chat in chats] == quickly


def test_a_rewrite_further_back_than_a_trial_reaches_starts_a_new_sample():
    encoder = load(save_model(template(close="<end>{{ '(old)' if loop.revindex > 6 }}")))
    assert [re.findall("«(.)", each) for each in shown(encoder, alternating(*"abcdefgh"))] == [
        [*"bdf"],
        ["h"],
    ]


@pytest.mark.parametrize("weight", [0, 1])
def test_a_reply_keeps_its_context_when_a_later_question_strips_unknown_markers(weight):
    head = "{% set asked = messages | selectattr('role', 'eq', 'user') | list | length %}"
    encoder = load(
        save_model(template("{{ m.content.split('[/T]')[-1] if asked > 1 else m.content }}", head))
    )
    chat = [turn("user", "Q"), turn("assistant", "[T]t[/T]a", weight=weight), turn("tool", "r")]
    first, second = shown(encoder, [*chat, *alternating("", "b", "Again", "c")[1:]])
    assert "[T]t[/T]a" in first and first.endswith("«b<end>»") and second.count("«") == 1


def test_a_dropped_text_is_not_taken_from_the_next_turn():
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}:{{ c.function | tojson }}"
    encoder = load(save_model(template(calls + "{% else %}{{ m.content }}{% endfor %}")))
    chat = [turn("user", "Q"), turn("assistant", "tool", tool_calls=[CALL]), turn("tool", "")]
    with pytest.raises(BadChat, match="drops the content of turn 1"):
        encode(encoder, [*chat, turn("assistant", "Rain")])


def test_a_column_for_the_template_may_hold_any_python_literal():
    row = {"messages": CHAT, "documents": "[{'text': 'Some words to cite', 'tags': {'x'}}]"}
    [text] = shown(load(save_model(template(head="{{ documents }}"))), row)
    assert text.startswith("<bos>" + row["documents"]) and text.count("«") == 2


BY_ID = (
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ m.content }}"
    "{{ raise_exception('no such call') if m.role == 'tool' and loop.previtem.tool_calls"
    " and loop.previtem.tool_calls[0].get('id') != m.get('tool_call_id') }}"
)


@pytest.mark.parametrize(
    ("source", "step"),
    [
        (template("{{ m.name }}: {{ m.content }}"), [turn("assistant", "a", name="Al"), turn("user", "b")]),
        ("{% for m in messages %}{{ m.content }}<end>{% endfor %}", alternating("", "a", "b")[1:]),
        (template(BY_ID), [turn("function_call", json.dumps(CALL["function"])), turn("observation", "b")]),
    ],
    ids=["named speakers", "no header", "calls without ids"],
)
def test_a_long_chat_is_rendered_whole_only_a_few_times(source, step, monkeypatch):
    encoder, sizes, render = load(save_model(source)), [], Template.render

    def counting(self, messages, *more):
        sizes.append(len(messages))
        return render(self, messages, *more)

    monkeypatch.setattr(Template, "render", counting)
    [text] = shown(encoder, [turn("user", "Q"), *step * 50])
    assert text.count("«") == 50 and sum(size > 10 for size in sizes) <= 6


def test_rendering_is_linear_in_a_long_chat_and_a_known_shape_costs_one_render(monkeypatch):
    whole, cut = (
        load(save_model(template()), **each) for each in ({}, {"per_turn": True, "max_length": 100})
    )
    rendered, render = [], Template.render
    monkeypatch.setattr(
        Template, "render", lambda self, m, *rest: (rendered.append(len(m)), render(self, m, *rest))[1]
    )
    chat = alternating(*(f"n{at}" for at in range(800)))
    assert shown(whole, chat)[0].count("«") == len(encode(cut, chat)) == 400
    assert sum(rendered) < 12 * len(chat)
    encode(whole, chat[:6])
    rendered.clear()
    encode(whole, chat[6:12])
    assert rendered == [6]
    steps = [turn("assistant", "", tool_calls=[CALL]), turn("tool", "Rain")] * 50
    for _ in range(2):
        rendered.clear()
        assert shown(whole, {"messages": [chat[0], *steps, chat[1]], "tools": TOOLS})[0].count("«") == 51
    assert len(rendered) == 5


@pytest.mark.parametrize("per_turn", [False, True])
@pytest.mark.parametrize("limit", [10, 300])
def test_a_huge_text_in_stretches_has_the_start_and_the_counts_of_the_whole(per_turn, limit, monkeypatch):
    rows = {"text": "Yes é 12  " * 900}, alternating("Grüß  Yes" * 700, "12 Yes " * 900, "More", "é" * 5000)
    encoder = load(save_model(template()), per_turn=per_turn, max_length=limit)

    def results():
        samples = (sample for row in rows for sample in encode(encoder, row))
        return [(ids[:limit].tolist(), mask[: limit if per_turn else None].tolist()) for ids, mask in samples]

    whole = results()
    sizes, by_tokenizer = [], encoder._vocabulary._path.encode
    monkeypatch.setattr(
        encoder._vocabulary._path, "encode", lambda texts: sizes.extend(texts.sizes) or by_tokenizer(texts)
    )
    monkeypatch.setattr("prep.chat.encoder._STRETCH_CHARS", 3000)
    monkeypatch.setattr("prep.chat.passages._LONG_TEXT", 100)
    assert results() == whole
    assert max(sizes) <= 2 * max(3000, 16 * limit)
