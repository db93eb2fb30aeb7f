"""Replaces e-mail addresses, public IP addresses, phone numbers and keys in texts.

A compiled loop finds the few places where one may stand, and regular expressions decide there.
"""

import ipaddress
import itertools
import re
import string
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prep.cleaning.counting.tags import U, entry_point, routine
from prep.cleaning.step_report import REDACTED
from prep.cleaning.steps import DocumentBatch, Step, Verdict
from prep.core.arrays import Array, Ragged, bounds_of, text_bytes
from prep.text.arrow import strings

Span = tuple[int, int]

_LETTERS = rb"[A-Za-z0-9]|[\xc3-\xc5][\x80-\xbf]"  # not all scripts: in Chinese, no space precedes an address
_LOCAL_PART = re.compile(rb"(?<!\\)(?:%s|_)(?:%s|[._%%+'=-])*+\Z" % (_LETTERS, _LETTERS))
_LABELS, _NO_PATH = rb"(?:(?:%s|-){1,63}+\.){1,8}" % _LETTERS, rb"(?![a-z.]*:[\w~.-]*[/.]\w)"
_DOMAIN = re.compile(
    _LABELS + rb"(?:xn--[a-z0-9]+|[A-Z]{2,24}|[A-Za-z][a-z]{1,23})(?![\w(]|\.\w+\()" + _NO_PATH  # and no call
)
_CERTAIN_DOMAIN = re.compile(
    rb"(?!self\.net)" + _LABELS + rb"(?:com|org|net|edu|gov)(?:\.[a-z]{2})?(?![a-z])" + _NO_PATH
)
"""It is no code, whatever follows. The text of a page often has no space between two elements."""
_ASSIGNED = re.compile(rb"\w+=")
_NO_DOMAIN = re.compile(
    rb"(?:self|np|torch|\dx)\..*|.*\.(?:png|jpe?g|gif|svg|webp|js|css|json|service|socket|timer|target|weight)"
)

_IPV4 = re.compile(rb"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\w|[-+~](?!\d+\.\d+\.\d+\.)[A-Za-z0-9])")
_IPV6 = re.compile(
    rb"(?<!\w)[23][0-9A-Fa-f]{3}:[0-9A-Fa-f]{1,4}(?::[0-9A-Fa-f]{0,4}){1,5}:[0-9A-Fa-f]{1,4}(?!\w|[:.]\w)"
)
_BEFORE_VERSION = re.compile(
    rb"(?i)(?:(?:\b(?:v|ver|rev|release|build|firmware|kernel|section|chapter|clause|oid)|version|\xc2\xa7)"
    rb"(?:s|\s+is)?[\s.:=_\"'(]*|[=<>~!]=\s?|[a-z][-@/](?<![a-z]@))\Z"
)
_NETWORK = re.compile(
    rb"(?i)\b(?:ips?|ipv4|dns|(?:name)?servers?|hosts?|addr(?:ess(?:es)?)?|ping|resolvers?|gateway)\b|://\d|\b8\.8\.[48]\."
)
_HEADING = re.compile(rb"(?m)^[\d.]{7,11}(?:\.(?: |\xc2\xa0)| [A-Z][a-z])")
_SMALL, _CONTEXT = 32, 40

_PHONE = re.compile(
    rb"(?:(?<![\w.+/)\]-])|(?<=\d{4}/))(?:"
    rb"\+(?!214748364|429496729)(?:1(?=(?:[ .()-]{0,2}\d){10}(?!\d))|[2-9]\d{0,2})"
    rb"(?:\d{8,13}|[ -]?\(\d{1,4}\)(?:[ -]?\d{1,10}+){1,5}"
    rb"|(?:[ -]\d{1,10}+){1,6}|(?:\.\d{1,4}+){3,5})"
    rb"|(?:1[ .-]?)?(?:\([2-9]\d\d\) ?\d{3}[ .-]|[2-9]\d\d-\d{3}-|[2-9]\d\d\.\d{3}\.)\d{4}"
    rb"|\(0[1-9]\d{0,3}\) ?\d{3,4}[ -]?\d{3,4}|0[1-9]\d{1,2}([ -])\d{3,4}\1\d{4}"
    rb")(?!(?!x\d)\w|[.,-]\d)"
)
_NAMED_PHONE = re.compile(
    rb"(?i)(?:\b(?:t(?:e|\xc3\xa9)l|phone|telephone|telefon[eo]?|fax|mobile?|whatsapp)(?: number| no)?(?: is)?"
    rb"|\bcall(?: us| me)?(?: at| on)?)[.: ]{1,4}(?!\d{4}-\d\d-\d\d|\d+\.\d+\.\d+\.\d+(?![.\d]))"
    rb"(\+?\(?\d{1,12}+\)?(?:[ ./-]\(?\d{2,10}+\)?){0,5})(?!\w)"
)
_PHONE_DIGITS = range(9, 16)
_UNBREAKABLE = {"\u00a0".encode(): b" ", "\u202f".encode(): b" ", "\u2011".encode(): b"-"}
_SEPARATOR_OR_BYTE = re.compile(b"|".join([*_UNBREAKABLE, b"."]), re.DOTALL)

_KEY_FORMS = {
    "AWS": rb"(?:AKIA|ASIA)[A-Z0-9]{16}",
    "GitHub": rb"gh[pousr]_[A-Za-z0-9]{30,255}|github_pat_\w{50,255}",
    "GitLab": rb"glpat-[\w-]{20,255}",
    "Google": rb"AIza[\w-]{35}|GOCSPX-[\w-]{28}",
    "Hugging Face": rb"hf_[A-Za-z0-9]{30,255}",
    "JSON Web Token": rb"eyJ[\w-]{10,1000}+\.eyJ[\w-]{8,}+\.[\w-]{16,}+",
    "npm and PyPI": rb"npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{50,}+",
    "OpenAI and Anthropic": rb"sk-(?:(?:proj|ant|svcacct|admin)-[\w-]{20,255}|[A-Za-z0-9]{20,255})",
    "Slack": rb"xox[abeprs]-\d[\w-]{14,255}",
    "Stripe": rb"[sr]k_(?:live|test)_[A-Za-z0-9]{16,255}",
}
_KEY_START = re.compile(
    rb"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))(?=A[KSI]|g[hil]|GO|hf_|eyJ|npm_|pypi-|[sr]k[-_]|xox)"
)
_KEY = re.compile(rb"(?:%s)(?![A-Za-z0-9])" % b"|".join(_KEY_FORMS.values()))
_AWS_SECRET = re.compile(
    rb"(?i)[\w-]{0,40}secret_access_key[\"']? ?[=:] ?[\"']?([A-Za-z0-9/+]{40})(?![\w/+])"
)
_PRIVATE_KEY = re.compile(
    rb"-{5,}+BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
    rb"(?:(?:\s|\\[rn]|[\"'>#]|(?:Proc-Type|DEK-Info|Version|Comment): [^\n\\]*+)*+[A-Za-z0-9+/=]{16,}+)++"
    rb"(?:(?:\s|\\[rn]|[\"'>#]|[A-Za-z0-9+/=]){0,64}+-----END [A-Z ]{0,40}-----)?"
)


def _emails(text: bytes, at: int, _: int) -> Iterator[Span]:
    domain = _DOMAIN.match(text, at + 1)
    if not domain or _NO_DOMAIN.fullmatch(domain[0]):
        domain = _CERTAIN_DOMAIN.match(text, at + 1)
    if domain and (local := _LOCAL_PART.search(text, max(0, at - 64), at)):
        assigned = _ASSIGNED.match(text, local.start(), at - 1)
        yield assigned.end() if assigned else local.start(), domain.end()


def _is_public(address: bytes) -> bool:
    try:
        parsed = ipaddress.ip_address(address.decode())
    except ValueError:
        return False
    return parsed.is_global and not parsed.is_multicast


def _ipv4_addresses(text: bytes, start: int, end: int) -> Iterator[Span]:
    for found in _IPV4.finditer(text, start, end + 16):
        first, last = found.span()
        if last > end or found[0].endswith(b".0.0") or not _is_public(found[0]):
            continue
        near = max(0, first - _CONTEXT)
        # Four small numbers are far more often a version or a section than an address.
        if all(int(part) < _SMALL for part in found[0].split(b".")) and (
            _HEADING.match(text, first) or not _NETWORK.search(text, near, last + _CONTEXT)
        ):
            continue
        if not _BEFORE_VERSION.search(text, near, first):
            yield first, last


def _ipv6_addresses(text: bytes, start: int, _: int) -> Iterator[Span]:
    if (found := _IPV6.match(text, start)) and _is_public(found[0]):
        yield found.span()


def _phone_numbers(text: bytes, start: int, end: int) -> Iterator[Span]:
    """Read no-break spaces and hyphens as plain ones."""
    if text[start:end].isascii():
        return _plain_phone_numbers(text, start, end)
    found = list(_SEPARATOR_OR_BYTE.finditer(text, max(0, start - _CONTEXT), end + _CONTEXT))
    plain = b"".join(_UNBREAKABLE.get(each[0], each[0]) for each in found)
    places = [*(each.start() for each in found), found[-1].end()]
    spans = _plain_phone_numbers(plain, bisect_left(places, start), bisect_left(places, end))
    return ((places[first], places[last]) for first, last in spans)


def _plain_phone_numbers(text: bytes, start: int, end: int) -> Iterator[Span]:
    bare = (found.span() for found in _PHONE.finditer(text, max(0, start - 2), end + 3))
    named = (found.span(1) for found in _NAMED_PHONE.finditer(text, max(0, start - 24), end + 3))
    for first, last in itertools.chain(bare, named):
        while (
            len(digits := re.sub(rb"\D", b"", text[first:last])) > _PHONE_DIGITS[-1]
            and b" " in text[first:last]
        ):
            last = text.rindex(b" ", first, last)  # another number follows
        if last <= end + 1 and len(digits) in _PHONE_DIGITS and not digits.endswith(b"000000"):
            yield first, last


def _keys(text: bytes, start: int, end: int) -> Iterator[Span]:
    for begun in _KEY_START.finditer(text, start, end):
        if found := _KEY.match(text, begun.start()):
            yield found.span()
    if found := _AWS_SECRET.match(text, start):
        yield found.span(1)


def _private_keys(text: bytes, start: int, _: int) -> Iterator[Span]:
    if found := _PRIVATE_KEY.match(text, start):
        yield found.span()


class _Finder(NamedTuple):
    kind: str
    find: Callable[[bytes, int, int], Iterator[Span]]
    replacement: bytes
    """Reserved for examples, so it is nobody's."""


_AT_SIGN, _DOTTED, _COLONS, _DIGITS, _LONG_WORD, _HYPHENS = range(6)
_FINDERS = {
    _AT_SIGN: _Finder("email", _emails, b"email@example.com"),
    _DOTTED: _Finder("ip", _ipv4_addresses, b"192.0.2.1"),
    _COLONS: _Finder("ip", _ipv6_addresses, b"2001:db8::1"),
    _DIGITS: _Finder("phone", _phone_numbers, b"555-0100"),
    _LONG_WORD: _Finder("secret", _keys, b"REDACTED"),
    _HYPHENS: _Finder("secret", _private_keys, b"REDACTED"),
}
"""By what the compiled loop saw."""

_IN_WORD, _STOPS, _DIGIT, _IN_NUMBER = 1, 2, 4, 8
_MEMBERS = {
    _IN_WORD: string.ascii_letters + string.digits + "_-",
    _STOPS: string.digits + "@-",
    _DIGIT: string.digits,
    _IN_NUMBER: string.digits + " ./-()" + b"".join(_UNBREAKABLE).decode("latin-1"),
}
_CLASSES = np.array(
    [sum(bit for bit, own in _MEMBERS.items() if chr(byte) in own) for byte in range(256)], np.uint8
)
_AT, _DOT, _COLON, _HYPHEN, _TWO, _THREE = b"@.:-23"
_KEY_LENGTH, _FEWEST_DIGITS = 20, _PHONE_DIGITS[0]


@routine
def _note(found: Array, count: int, row: int, sign: int, start: int, end: int) -> int:
    if count < len(found):
        found[count, 0], found[count, 1], found[count, 2], found[count, 3] = row, sign, start, end
    return count + 1


@entry_point
def _find_signs(data: Array, bounds: Array, found: Array) -> int:
    """Note the row, the sign and the span of each place to look at. Return how many there are, also beyond `found`."""
    count = 0
    for row in range(len(bounds) - 1):
        text, word, number_end = data[bounds[row] : bounds[row + 1]], 0, 0
        for at in range(len(text)):
            byte = text[U(at)]
            own = _CLASSES[byte]
            word = (word + 1) * (own & _IN_WORD)
            if word == _KEY_LENGTH:
                end = at
                while end < len(text) and _CLASSES[text[U(end)]] & _IN_WORD:
                    end += 1
                count = _note(found, count, row, _LONG_WORD, at + 1 - word, end)
            if not own & _STOPS:
                continue
            if byte == _AT:
                count = _note(found, count, row, _AT_SIGN, at, at) if at and text[at - 1] > 32 else count
            elif byte == _HYPHEN:
                if at + 5 < len(text) and text[at + 1] == text[at + 4] == _HYPHEN != text[at + 5] > _AT:
                    count = _note(found, count, row, _HYPHENS, at, at)
            else:
                if _TWO <= byte <= _THREE and at + 4 < len(text) and text[at + 4] == _COLON:
                    count = _note(found, count, row, _COLONS, at, at)
                if at >= number_end:
                    digits, dots, number_end = 0, 0, at
                    while number_end < len(text) and _CLASSES[text[U(number_end)]] & _IN_NUMBER:
                        digits += _CLASSES[text[U(number_end)]] & _DIGIT != 0
                        dots, number_end = dots + (text[U(number_end)] == _DOT), number_end + 1
                    if dots >= 3 and digits >= 4:
                        count = _note(found, count, row, _DOTTED, at, number_end)
                    if digits >= _FEWEST_DIGITS:
                        count = _note(found, count, row, _DIGITS, at, number_end)
    return count


def _signs(texts: Ragged) -> Array:
    found = np.empty((len(texts.values) // 256 + 16, 4), np.int64)
    if (count := _find_signs(*texts, found)) > len(found):
        _find_signs(*texts, found := np.empty((count, 4), np.int64))
    return found[:count]


def redacted(texts: Ragged, kinds: Sequence[str]) -> tuple[Ragged, Counter[str]]:
    """Return the texts with their replacements, and how many there are of each kind."""
    signs, counts = _signs(texts), Counter[str]()
    signs = signs[np.isin(signs[:, 1], [sign for sign, each in _FINDERS.items() if each.kind in kinds])]
    rows, edited = [], []
    for row, own in itertools.groupby(signs.tolist(), lambda each: each[0]):
        text, parts, done = texts.row(row).tobytes(), [], 0
        spans = [
            (first, -last, sign)
            for _, sign, start, end in own
            for first, last in _FINDERS[sign].find(text, start, end)
        ]
        for first, negated, sign in sorted(spans):  # of those that overlap, the first and longest is replaced
            if first >= done:
                parts += [text[done:first], _FINDERS[sign].replacement]
                counts[_FINDERS[sign].kind] += 1
            done = max(done, -negated)
        if parts:
            rows.append(row)
            edited.append(b"".join([*parts, text[done:]]))
    new = Ragged(np.frombuffer(b"".join(edited), np.uint8), bounds_of([*map(len, edited)]))
    return texts.replaced(np.array(rows), new) if rows else texts, counts


def redaction_step(kinds: Sequence[str]) -> Step:
    def judge(documents: DocumentBatch) -> Verdict:
        (values, bounds), counts = redacted(text_bytes(documents.texts), kinds)
        texts: pa.LargeStringArray | None = strings(values.data, bounds) if counts else None
        found = {kind: counts[kind] for kind in kinds}
        return Verdict(np.zeros(len(documents.rows), bool), texts, counts={REDACTED: found})

    def conceal(text: bytes) -> bytes:
        return redacted(Ragged(np.frombuffer(text, np.uint8), bounds_of([len(text)])), kinds)[
            0
        ].values.tobytes()

    return Step("redact", [], judge, edits=True, conceal=conceal)
