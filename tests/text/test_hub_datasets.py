"""What `datasets` takes for a repository's train split is held against all of the repository's files."""

from tests.corpora import write_jsonl, write_parquet
from tests.tasks.test_tokenize_remote import hub, read  # noqa: F401

REPOSITORIES = {
    "beside": "corpus.jsonl test.jsonl",
    "mixed": "a.jsonl b.jsonl c.part",
    "formats": "train-0.jsonl train-1.jsonl train-2.parquet",
    "named": "base/train.jsonl base/test.jsonl red-team/attempts.jsonl",
    "card": "a.jsonl README.md logo.png load.py",
    "listed": "rows/a.jsonl rows/b_test.jsonl raw.zip",
}


def test_a_hub_dataset_is_read_in_full_and_without_its_test_split(hub):  # noqa: F811
    for repository, names in REPOSITORIES.items():
        folder = hub.commit(f"org/{repository}")
        for name in names.split():
            (write_parquet if name.endswith(".parquet") else write_jsonl)(folder / name, [name])
    (folder / "README.md").write_text("---\nconfigs:\n- {config_name: default, data_files: rows/*}\n---\n")
    cases = [
        ({"path": "org/beside"}, "in no split: hf://datasets/org/beside@"),
        ({"path": "org/beside", "split": "test"}, ["test.jsonl"]),
        ({"path": "hf://datasets/org/beside/*"}, "split beside other data"),
        ({"path": "hf://datasets/org/beside/*", "exclude": "test"}, ["corpus.jsonl"]),
        ({"path": "org/mixed"}, "c.part"),
        ({"path": "org/mixed", "exclude": "c.part"}, ["a.jsonl", "b.jsonl"]),
        ({"path": "org/formats"}, "train-2.parquet"),
        ({"path": "org/named"}, ["base/train.jsonl"]),
        ({"path": "org/card"}, ["a.jsonl"]),
        ({"path": ["org/card", "hf://datasets/org/card/*.jsonl"]}, ["a.jsonl"]),
        ({"path": "org/listed"}, "split beside other data"),
        ({"path": "org/listed", "exclude": "b_test"}, ["rows/a.jsonl"]),
        ({"path": "hf://datasets/org/web/small"}, "small/test-0.parquet"),
        ({"path": "hf://datasets/org/web@main/small/test-*"}, ["test"]),
    ]
    for (keys, wanted), got in zip(cases, read(hub, *(keys for keys, _ in cases)), strict=True):
        assert got == wanted if isinstance(wanted, list) else "InputError" in got and wanted in got, keys
