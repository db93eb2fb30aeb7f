import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from prep.cleaning import words
from prep.cleaning.words import WORD_MASK, word_hashes
from prep.core.arrays import text_bytes


def hashes(texts, mask=WORD_MASK):
    found = word_hashes(text_bytes(pa.array(texts, pa.large_string())))
    return [(found.row(row) & mask).tolist() for row in range(len(texts))]


def test_case_accents_punctuation_and_spacing_do_not_matter():
    plain, *same, other = hashes(
        [
            "dont stop at the cafe 42",
            "Don't STOP,at\r\n\tthe  café—42!",
            "\ufeffDon’t stop at the cafe\u0301 ４２",
            "dont stop at the cafe 43",
        ]
    )
    assert len(set(plain)) == 6 and same == [plain, plain] and other[:5] == plain[:5] and other != plain


def test_a_character_is_a_word_where_a_script_has_no_spaces():
    texts = ["東京タワー", "a東b", "안녕 하세요", "हिन्दी भाषा", "?! 😀", "", None, "𠀀𠀁"]
    assert list(map(len, hashes(texts))) == [5, 3, 2, 2, 0, 0, 0, 2]


def plain_hashes(text):
    """A word's sum is a polynomial of its entries and those before it. Those after the last word go with that."""
    sums, state, inside = [], 0, False
    for point in map(ord, text):
        beyond = point | words.ALONE if point < words.IDEOGRAPHS_END else words.SEPARATOR
        if (
            entry := int(words.character_table()[point]) if point < words.TABLE_SIZE else beyond
        ) == words.IGNORED:
            continue
        is_letter, is_alone = entry & int(WORD_MASK) != 0, entry & words.ALONE != 0
        if inside and (is_alone or not is_letter):
            sums, state = [*sums, state], 0
        state, inside = state * int(words.STEP) + entry, is_letter and not is_alone
        if is_alone:
            sums, state = [*sums, state], 0
    if inside:
        sums.append(state)
    elif sums:
        sums[-1] += state * int(words.MIX)
    sums = np.array([each % 2**64 for each in sums], np.uint64)
    return ((words.mixed(sums & WORD_MASK) & WORD_MASK) | (sums & ~WORD_MASK)).tolist()


@given(st.lists(st.none() | st.text() | st.text("aB ’東é\u0301.𠀀+≤(")))
def test_the_kernel_gives_the_bits_of_the_plain_code(texts):
    assert hashes(texts, ~np.uint64(0)) == [plain_hashes(text or "") for text in texts]


def test_a_slice_is_read_from_its_own_start():
    texts = text_bytes(pa.array(["ab", "c", "de"], pa.large_string()).slice(1))
    assert texts.values.tobytes() == b"cde" and np.array_equal(texts.bounds, [0, 1, 3])
