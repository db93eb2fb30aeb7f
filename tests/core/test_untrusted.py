import itertools
import random

from prep.core.untrusted import natural_key


def test_names_sort_by_their_texts_and_the_values_of_their_numbers():
    def by_parts(name):
        runs = [(digits, "".join(run)) for digits, run in itertools.groupby(name, "0123456789".__contains__)]
        parts = [int(run) if digits else run for digits, run in runs]
        return [""] * name[:1].isdecimal() + parts, name

    rng = random.Random(0)
    names = ["".join(rng.choices("0001299a.-\0\1~é", k=rng.randrange(8))) for _ in range(5000)]
    names += ["a" + "9" * 99, "a" + "1" * 100, "a" + "0" * 200]
    assert sorted(names, key=natural_key) == sorted(names, key=by_parts)
