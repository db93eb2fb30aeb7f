"""Each trainer's files: their names, and how ids lie in them. `writers` holds the byte work."""

import logging
import re
from dataclasses import dataclass

from prep.core.errors import SettingsError

log = logging.getLogger(__name__)

SPLITS = ("val", "train")
"""In the order of publication."""


@dataclass(frozen=True)
class Format:
    shard: str
    """The name of a file of ids."""
    companions: tuple[str, ...] = ()
    """The suffixes that stand in for its last one, in the names of the files beside it."""
    shard_tokens: int | None = None
    """The default; None where the trainer reads one file a split."""
    packed: bool = False
    """A header, the EOT before each document, and documents that span shards."""
    narrow_vocabulary: int = 1 << 16
    """The largest whose ids are 16 bits wide."""
    wide: str = "uint32"

    def dtype(self, vocabulary: int) -> str:
        return "uint16" if vocabulary <= self.narrow_vocabulary else self.wide


FORMATS = {
    "nanogpt": Format("{split}.bin"),
    "llmc": Format("{name}_{split}_{number:06d}.bin", shard_tokens=100_000_000, packed=True),
    "npy": Format("{name}_{split}_{number:06d}.npy", shard_tokens=100_000_000, packed=True),
    "megatron": Format("{split}_text_document.bin", (".idx",), narrow_vocabulary=65_499, wide="int32"),
    "datatrove": Format("{split}/{number:05d}_{name}.ds", (".ds.index", ".ds.metadata"), 1_000_000_000),
    "olmo": Format("{split}/part-0-{number:05d}.npy", (".csv.gz",), 1_000_000_000),
}
_LLMC_LARGEST = 1_400_000_000  # its header counts in int32, and a last shard may be half as large again


@dataclass(frozen=True)
class TokenizerRecord:
    """What a token artifact records of its tokenizer."""

    name: str
    loadable: str
    version: str
    size: int
    eot: int
    bos: int | None


@dataclass(frozen=True)
class FileLayout:
    format: str = "nanogpt"
    name: str = "data"
    shard_tokens: int | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,99}", self.name):
            raise SettingsError(f"name={self.name} goes into file names: use letters, digits and _ . - only.")
        if self.format == "npy" and re.search("train|val", self.name):
            raise SettingsError(
                f"name={self.name} cannot hold 'train' or 'val': npy's reader tells the splits by these words."
            )
        if self.format == "llmc" and (self.shard_tokens or 0) > _LLMC_LARGEST:
            raise SettingsError(f"llmc's header holds no shard_tokens above {_LLMC_LARGEST:,}.")

    @property
    def spec(self) -> Format:
        return FORMATS[self.format]

    @property
    def limit(self) -> int | None:
        return self.spec.shard_tokens and (self.shard_tokens or self.spec.shard_tokens)

    def shard(self, split: str, number: int) -> str:
        return self.spec.shard.format(name=self.name, split=split, number=number)

    def companions(self, shard: str) -> list[str]:
        return [shard.rpartition(".")[0] + suffix for suffix in self.spec.companions]

    def claims(self) -> tuple[list[str], list[str]]:
        """The names that are known beforehand, and globs for all that the trainer would take for shards."""
        pattern = re.sub(r"\{number:\w+\}", "*", self.spec.shard)
        shards = [pattern.format(name=self.name, split=split) for split in SPLITS]
        names = [name for shard in shards for name in (*self.companions(shard), shard)]
        return ([], names) if self.limit else (names, [])

    def warn_of_misfits(self, vocabulary: int) -> None:
        if self.shard_tokens and not self.limit:
            log.warning("shard_tokens has no effect: %s reads one file a split.", self.format)
        if self.format != "nanogpt":
            return
        if self.spec.dtype(vocabulary) != "uint16":
            log.warning("These ids are 32 bits wide: change np.uint16 to np.uint32 in nanoGPT's get_batch.")
        if vocabulary > 50_304:
            log.warning(
                "nanoGPT assumes a vocabulary of 50,304: raise its vocab_size to %s or more.",
                f"{vocabulary:,}",
            )
