"""The table of trainers: the names of each one's files, and the settings that it needs for them.

It imports no array library, so that help and reruns stay quick. `layouts` writes and reads the files.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

SPLITS = ("train", "val")
TEMPLATE = "chat_template.jinja"
SAVED_DATASET = INFO, STATE = "dataset_info.json", "state.json"
DATA, FREQUENCIES = "data-00000-of-00001.arrow", "token_freq.pt"
"""With those two, the files of a draft model's samples."""


@dataclass(frozen=True)
class Written:
    """What a trainer's settings depend on."""

    folder: str
    has_val: bool
    max_length: int
    has_template: bool
    """Whether a template of the user's is saved with the data. The tuned model must get it."""
    may_pack: bool
    vocab_size: int
    eos_id: int
    pad_id: int

    @property
    def template(self) -> str:
        return f"{self.folder}/{TEMPLATE}"

    def copy_template(self, label: str = "afterwards") -> dict[str, str]:
        """Give the summary's line for a trainer that has no setting for the template."""
        return {label: f"copy {self.template} into the tuned model's folder"} if self.has_template else {}


@dataclass(frozen=True)
class Trainer:
    shard_files: Sequence[str]
    """The names of a shard's files, with `{}` for its number. The first holds the ids."""
    settings: Callable[[Written], dict[str, str]]
    """The lines of the summary."""
    folder_files: Sequence[str] = ()
    """The small files that describe a split's shards."""
    own_packing: str | None = None
    """For a trainer that reads no packed rows: how it packs samples itself."""

    def patterns(self) -> list[str]:
        names = [*self.shard_files, *self.folder_files]
        return [f"{split}/{name.format('[0-9]*')}" for split in SPLITS for name in names]


def olmo_dtype(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 1 << 16 else "uint32"


def _trl(written: Written) -> dict[str, str]:
    load = 'load_dataset("parquet", data_files="{}/{}/*.parquet", split="train")'.format
    template = f', chat_template_path="{written.template}"' * written.has_template
    return {
        "load with": load(written.folder, "train"),
        **({"load val with": load(written.folder, "val")} if written.has_val else {}),
        "train with": f"SFTConfig(max_length=None, packing=False{template}), and no data_collator",
    }


def _axolotl(written: Written) -> dict[str, str]:
    folder, length = written.folder, written.max_length
    val = f", test_datasets: [{{path: {folder}/val, split: train}}]" * written.has_val
    template = f", chat_template: jinja, chat_template_jinja: {written.template}" * written.has_template
    return {
        "axolotl": f"datasets: [{{path: {folder}/train}}]{val}, sequence_len: {length}, "
        f"sample_packing: {str(written.may_pack).lower()}{template}",
        # It insists on the name of a dataset, which it then does not look up.
        "LLaMA-Factory": f"tokenized_path: {folder}/train, dataset: unused, cutoff_len: {length}",
        **written.copy_template("after LLaMA-Factory"),
    }


def _olmo(written: Written) -> dict[str, str]:
    train = f"{written.folder}/train"
    power_of_two = 1 << (written.max_length - 1).bit_length()  # its packer takes no other length
    return {
        "tokenizer": f"TokenizerConfig(vocab_size={written.vocab_size}, eos_token_id={written.eos_id}, "
        f"pad_token_id={written.pad_id})",
        # By default it ends a sample at each EOS, which in most chats is after every turn.
        "train with": f'NumpyPackedFSLDatasetConfig(tokenizer=tokenizer, paths=["{train}/token_ids_part_*.npy"], '
        f'label_mask_paths=["{train}/labels_mask_part_*.npy"], expand_glob=True, '
        f'dtype="{olmo_dtype(written.vocab_size)}", sequence_length={power_of_two}, '
        "use_array_if_local=False, generate_doc_lengths=True)",
        **written.copy_template(),
    }


def _megatron(written: Written) -> dict[str, str]:
    val = f', packed_val_data_path="{written.folder}/val/*.parquet"' * written.has_val
    return {
        "train with": f'GPTSFTDatasetConfig(dataset_root="{written.folder}", seq_length={written.max_length}, '
        f"do_validation={written.has_val}, do_test=False, enable_offline_packing=True, "
        f"offline_packing_specs=PackedSequenceSpecs(packed_sequence_size={written.max_length}, "
        f'packed_train_data_path="{written.folder}/train/*.parquet"{val}))',
        **written.copy_template(),
    }


TRAINERS = {
    "trl": Trainer(["part-{}.parquet"], _trl),
    "axolotl": Trainer(["data-{}.arrow"], _axolotl, SAVED_DATASET, "set sample_packing: true in its config"),
    "olmo": Trainer(
        ["token_ids_part_{}.npy", "labels_mask_part_{}.npy", "token_ids_part_{}.csv.gz"],
        _olmo,
        own_packing="use the NumpyPackedFSLDatasetConfig that the summary prints",
    ),
    "megatron": Trainer(["part-{}.idx.parquet"], _megatron),
}
