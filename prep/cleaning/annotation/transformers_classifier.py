"""Scores texts with a transformers model for sequence classification, as its pipeline does with truncation."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import transformers

from prep.core.arrays import Array
from prep.core.errors import InputError, one_line
from prep.core.secrets import redact
from prep.core.untrusted import printable, some
from prep.stores.mirror import ModelFiles

_BATCH_TOKENS = {"cpu": 2048, "cuda": 32_768}
_CHARS_PER_TOKEN = 64
"""Far more than any text needs, so that cutting a long one before it is tokenized changes nothing."""
_UNLIMITED = 1 << 20


class TransformersClassifier:
    def __init__(self, files: ModelFiles, device: str) -> None:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        name = redact(files.name)
        found: dict[str, Any] = {"revision": files.commit, "trust_remote_code": False}
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(files.loadable(), **found)
            model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
                files.loadable(), dtype=torch.float32, output_loading_info=True, **found
            )
        except Exception as error:  # of many types
            raise InputError(
                printable(f"{name} cannot be loaded as a classifier: {one_line(error)}")
            ) from None
        if missing := sorted(loading["missing_keys"]):
            raise InputError(
                printable(f"{name} is no trained classifier: it lacks the weights {some(missing)}.")
            )
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):  # which transformers makes up
            raise InputError(printable(f"{name} has no tokenizer. Save it into the model's folder."))
        config = model.config
        self.labels: Sequence[str] = [str(config.id2label[number]) for number in range(config.num_labels)]
        self._is_multi_label = config.problem_type == "multi_label_classification"
        self.is_regression = config.problem_type == "regression" or (
            config.num_labels == 1 and not self._is_multi_label
        )
        positions = getattr(config, "max_position_embeddings", _UNLIMITED)
        self._length = min(self._tokenizer.model_max_length, positions if positions > 0 else _UNLIMITED)
        self._tokenizer.padding_side = "right"
        can_pad = (
            self._tokenizer.pad_token_id is not None and self._tokenizer.pad_token_id == config.pad_token_id
        )
        self._batch_tokens = _BATCH_TOKENS[device.partition(":")[0]] * can_pad
        self._model, self._device, self._lock = model.to(device).eval(), device, threading.Lock()

    def predict(self, texts: pa.LargeStringArray, label: int | None) -> tuple[Array, Array]:
        heads = pc.utf8_slice_codeunits(texts.fill_null(""), 0, _CHARS_PER_TOKEN * self._length).to_pylist()
        scores = torch.full((len(heads), len(self.labels)), torch.nan)  # stays for a text without tokens
        with self._lock, torch.inference_mode():  # torch uses every core itself
            encoded = self._tokenizer(heads, truncation=True, max_length=self._length)
            for rows in self._batches(list(map(len, encoded["input_ids"]))):
                chosen = {name: [values[row] for row in rows] for name, values in encoded.items()}
                batch = self._tokenizer.pad(chosen, padding=len(rows) > 1, return_tensors="pt")
                scores[rows] = self._model(**batch.to(self._device)).logits.cpu()
        if not self.is_regression:
            scores = scores.sigmoid() if self._is_multi_label else scores.softmax(1)
        labels = scores.argmax(1).numpy() if label is None else np.full(len(heads), label)
        return labels, scores.numpy()[np.arange(len(heads)), labels]

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Group rows of similar length, so that little of a batch is padding."""
        rows = sorted((row for row, length in enumerate(lengths) if length), key=lambda row: -lengths[row])
        start = 0
        while start < len(rows):
            count = max(1, self._batch_tokens // lengths[rows[start]])
            yield rows[start : start + count]
            start += count
