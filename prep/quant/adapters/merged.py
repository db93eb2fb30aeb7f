"""A model with its adapters attached. Importing this loads no numpy, so a job without adapters starts quickly."""

from dataclasses import dataclass, field
from typing import Any

from prep.checkpoints.model import Model
from prep.quant.weights import Weight
from prep.stores.files import Input


@dataclass(frozen=True)
class Merged:
    model: Model
    """The source, with the config and the tokenizer that fit the merged weights."""
    weights: list[Weight]
    inputs: list[Input] = field(default_factory=list)
    """What shapes the bytes besides the source's weights."""
    changes_companions: bool = False
    stats: dict[str, Any] = field(default_factory=dict)
