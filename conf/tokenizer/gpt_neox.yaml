# The tokenizer of GPT-NeoX and Pythia.
name: EleutherAI/gpt-neox-20b
eos: "<|endoftext|>"
