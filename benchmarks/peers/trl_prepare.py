"""TRL's own preparation of chats, as SFTTrainer runs it: templates, masks, labels and packing.

Saves the seconds that the preparation took, apart from imports and loading the model.
"""

import os
import sys
import time
from pathlib import Path

from datasets import load_dataset
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

chats, name, max_length, out, *template = sys.argv[1:]
# TRL has no masks for this model's own template, so it gets the same text with generation marks.
tokenizer = AutoTokenizer.from_pretrained(name)
tokenizer.chat_template = tokenizer.chat_template.replace(
    "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}",
    "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}"
    "{% generation %}{{message['content'] + '<|im_end|>'}}{% endgeneration %}"
    "{% else %}{{message['content'] + '<|im_end|>'}}{% endif %}{{'\n'}}",
)
if template:
    tokenizer.chat_template = Path(*template).read_text()
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
cores = len(os.sched_getaffinity(0))
options = {"packing": True, "assistant_only_loss": True, "dataset_num_proc": cores, "use_cpu": True}
config = SFTConfig(out, max_length=int(max_length), **options)
started = time.perf_counter()
rows = load_dataset("json", data_files=chats, split="train", cache_dir=out)
SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
Path(out, "seconds").write_text(str(time.perf_counter() - started))
