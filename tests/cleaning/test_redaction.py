import random
import time
from pathlib import Path

import pytest

from prep.cleaning.redaction import redaction_step
from prep.cleaning.report import figures
from prep.cleaning.step_settings import PRIVATE_KINDS
from prep.core.errors import PrepError
from tests.cleaning.made import clean, duplicates, judged, kept
from tests.corpora import write_jsonl
from tests.crawls_made import response

# Joined here, so that no scanner of repositories takes them for real ones.
BODY = "a1B2c3D4e5" * 10
KEYS = [
    *(
        f"{start}_{BODY[:size]}"
        for start, size in [("ghp", 36), ("hf", 34), ("github_pat", 82), ("sk_live", 24)]
    ),
    *(
        f"{start}-{BODY[:size]}"
        for start, size in [("sk", 48), ("sk-ant-api03", 90), ("glpat", 20), ("xoxb-12", 30)]
    ),
    "AKIA" + BODY[:16].upper(),
    "AIza" + BODY[:35],
    f"eyJ{BODY[:20]}.eyJ{BODY[:30]}.{BODY[:43]}",
    "\n".join(
        [
            "-----BEGIN RSA PRIVATE" + " KEY-----",
            BODY[:64],
            BODY[:64],
            "ab==",
            "-----END RSA PRIVATE KEY-----",
        ]
    ),
]
PRIVATE = {
    "email@example.com": [
        "a@b.io",
        "Jo.O'Neil+x@mail.uni-köln.de",
        "josé_1@EXAMPLE.ORG",
        "12345678901@qq.com",
        "ann@np.edu.sg",
    ],
    "192.0.2.1": ["93.184.216.34", "8.8.8.8", "151.101.1.69"],
    "2001:db8::1": ["2606:4700:4700::1111", "2a00:1450:4001:81b:0:0:0:200e"],
    "555-0100": [
        *(
            "(415) 555-2671",
            "415-555-2671",
            "415.555.2671",
            "1-800-555-0199",
            "+1 415 555 2671",
            "+14155552671",
            "+33\u00a01\u00a023\u202f45\u00a067\u00a089",
            "415\u2011555\u20112671",
        ),
        *("+1 (415) 555-2671", "+44 20 7946 0958", "+49 (0)30 1234567", "+33 1 23 45 67 89", "020 7946 0958"),
    ],
    "REDACTED": KEYS,
}
AROUND = ["{}", "See {}.", "({})", '"{}",', "x: {}\nnext", "<{}>", "请联系{}谢谢", "key={} and"]
LEFT_ALONE = [
    *(
        "version 93.1.216.34",
        "v10.40.3.4",
        "numpy==1.26.40.1",
        "Chrome/120.1.6099.10",
        "1.2.3.4.5",
        "1.2.3.4",
    ),
    *(
        "\n3.1.2.1. The server",
        "+2147483647",
        "10.0.19041.1",
        "linux-2.6.32.71",
        "2.6.32.71-generic",
        "999.1.1.1",
    ),
    *(
        "192.168.1.1",
        "10.0.0.1",
        "127.0.0.1",
        "255.255.255.0",
        "224.0.0.251",
        "fe80::1",
        "a[2000::2]",
        "2024:01:15",
    ),
    *("2024-01-15", "2024-01-15 10:30:00 +0100", "15.01.2024", "01-15-2024 1030", "1990-2000 2001-2010"),
    *("978-3-16-148410-0", "1 234 567 890", "1,234,567,890", "3.14159265358", "+40.71277612", "1700000000"),
    *(
        "x+12345678901",
        "100 200 3000",
        "0001 0010 0100",
        "550e8400-e29b-41d4-a716-446655440000",
        "+1 000 000 000",
    ),
    *("@property", "a @ b", "x@w.T", "x@self.weight", "q@k.transpose(1, 2)", "react@18.2.0", "logo@2x.png"),
    *(
        "git@github.com:org/repo.git",
        "me@host.com.au:/srv/files",
        "x@self.net(y)",
        "root@localhost",
        "getty@tty1.service",
        "sk-learn-is-a-library-for-learning",
    ),
    *(
        "task-" + BODY[:30],
        "hf_hub_download_with_a_very_long_name_here",
        "da39a3ee5e6b4b0d3255bfef95601890afd80709",
    ),
    "-----BEGIN PUBLIC KEY-----\n" + BODY,
]


def redacted(texts, kinds=PRIVATE_KINDS):
    result = judged([redaction_step(kinds)], texts)[1]
    result.validate(full=True)
    return result.to_pylist()


@pytest.mark.parametrize("replacement", PRIVATE)
def test_private_data_is_replaced_wherever_it_stands(replacement):
    given = [form.format(each) for each in PRIVATE[replacement] for form in AROUND]
    expected = [form.format(replacement) for _ in PRIVATE[replacement] for form in AROUND]
    assert dict(zip(given, redacted(given), strict=True)) == dict(zip(given, expected, strict=True))


def test_the_words_nearby_decide_what_is_ambiguous():
    cases = {
        "The DNS server is 1.1.1.1": "The DNS server is 192.0.2.1",
        "http://93.184.216.34:80/a root@93.184.216.34": "http://192.0.2.1:80/a root@192.0.2.1",
        "93.184.216.34-93.184.216.99": "192.0.2.1-192.0.2.1",
        "Tel.: 030 1234567, fax 4155552671": "Tel.: 555-0100, fax 555-0100",
        "ann@corp.comPhone, _bo@corp.org_": "email@example.comPhone, email@example.com_",
        "cy@corp.co.uk or cy@corp.com(office)": "email@example.com or email@example.com(office)",
        "415-555-2671/415-555-2672x12": "555-0100/555-0100x12",
        "Write to bob@corp.com:\nhe knows": "Write to email@example.com:\nhe knows",
        f"aws_secret_access_key = {BODY[:40]}": "aws_secret_access_key = REDACTED",
    }
    assert redacted(list(cases)) == list(cases.values())


def test_versions_dates_numbers_and_code_are_left_alone():
    texts = [form.format(each) for each in LEFT_ALONE for form in ("{}", "See {} here.")]
    assert redacted(texts) == texts


def test_only_the_named_kinds_are_replaced():
    assert redacted(["a@b.io 8.8.8.8 415-555-2671"], ["ip"]) == ["a@b.io 192.0.2.1 415-555-2671"]


def test_a_text_s_result_does_not_depend_on_its_neighbours():
    rng = random.Random(0)
    pieces = [*(each for group in PRIVATE.values() for each in group), *LEFT_ALONE, *"@.-+ 1é\n", ""]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(4))) for _ in range(500)]
    assert redacted(texts) == [redacted([text])[0] for text in texts]


@pytest.mark.parametrize(
    "piece", ["a@", "1.", "1 ", "+2 ", "a", "eyJ-", "sk-", "2000:", "-----BEGIN PRIVATE" + " KEY-----"]
)
def test_time_is_linear_in_repetitive_text(piece):
    redacted([piece])
    started = time.process_time()
    redacted([piece * (60_000 // len(piece))])
    assert time.process_time() - started < 1


def test_duplicates_are_judged_on_the_redacted_text():
    write_jsonl("a.jsonl", ["Ask ann@corp.com", "Ask bob@corp.com", "Ask me"])
    made = clean("a.jsonl", redact="email", dedup="exact")
    assert kept() == [{"text": "Ask email@example.com"}, {"text": "Ask me"}] and duplicates() == {1: 0}
    assert made.stats["tally"]["redacted text"]["counts"] == {"email": 2}


def test_the_summary_names_the_other_columns_of_text():
    write_jsonl(
        "a.jsonl", [{"text": "a", "n": 1, "title": "ann@corp.com", "meta": {"body": "b", "to": ["c"]}}]
    )
    made = clean("a.jsonl", redact="email", dataset={"column": "meta.body"})
    assert figures(made)["not redacted"] == "the columns text, title, meta.to"
    assert "not redacted" not in figures(clean("a.jsonl", "plain", dedup="exact"))


def test_what_is_redacted_appears_in_no_report_manifest_or_message(capsys):
    quiz = "which of these eight long words does ann.quetzal@corp.com know best"
    Path("private_lab.py").write_text(
        "def short(batch): return [len(t) > 30 for t in batch['text'].to_pylist()]\n"
        "def size(batch): return [len(t) for t in batch['text'].to_pylist()]\n"
        "def fail(batch): float(batch['text'][0].as_py())"
    )
    texts = [
        "ann.quetzal@corp.com",
        quiz,
        *["Please write to ann.quetzal@corp.com soon"] * 2,
        "ann.quetzal@corp.com " * 50,
    ]
    write_jsonl("a.jsonl", texts)
    write_jsonl("quiz.jsonl", [quiz])
    keys = {
        "redact": "email",
        "annotate": {"size": "private_lab:size"},
        "keep": "size < 100",
        "dedup": "near",
    }
    made = clean("a.jsonl", filters="private_lab:short", against="quiz.jsonl", tracking="local", **keys)
    assert [each["documents"] for each in made.stats["funnel"]] == [1, 1, 1, 1]
    with pytest.raises(PrepError, match=r"email@example\.com") as caught:
        clean("a.jsonl", "failed", filters="private_lab:fail", tracking="local", **keys)
    written = [path for path in Path().rglob("*") if path.is_file() and path.suffix != ".jsonl"]
    assert any(path.suffix == ".html" and b"email@example.com" in path.read_bytes() for path in written)
    assert not [path for path in written if b"quetzal" in path.read_bytes()]
    assert "quetzal" not in f"{capsys.readouterr()}{caught.value}"


def test_an_error_that_quotes_the_source_is_redacted():
    Path("a.warc").write_bytes(response(b"%PDF-1.4", "https://example.org/to/ann.quetzal@corp.com"))
    write_jsonl("a.jsonl", [{"who": "ann.quetzal@corp.com"}])
    for name in "a.warc", "a.jsonl":
        with pytest.raises(PrepError, match=r"email@example\.com") as caught:
            clean(name, f"{name}_out", redact="email", workers=1)
        assert "quetzal" not in str(caught.value)
