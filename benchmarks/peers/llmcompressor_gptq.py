"""llmcompressor's best W4A16 recipe without a GPU: GPTQ with a search for scales, in groups of 64."""

import sys

import pyarrow.parquet as pq
import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

source, texts, samples, length, out = sys.argv[1:]
model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
torch.set_num_threads(1)
model = model.float() if model.dtype == torch.half else model  # few CPUs can multiply in float16
rows = next(pq.ParquetFile(texts).iter_batches(int(samples), columns=["text"]))["text"].to_pylist()
dataset = Dataset.from_dict(dict(tokenizer(rows, truncation=True, max_length=int(length))))
weights = QuantizationArgs(num_bits=4, strategy="group", group_size=64, observer="mse")
scheme = QuantizationScheme(targets=["Linear"], weights=weights)
oneshot(
    model=model,
    dataset=dataset,
    recipe=GPTQModifier(config_groups={"W4A16": scheme}, ignore=["lm_head", "embed_out"]),
    max_seq_length=int(length),
    num_calibration_samples=int(samples),
)
model.save_pretrained(out, save_compressed=True)
tokenizer.save_pretrained(out)
