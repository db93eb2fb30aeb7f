# OLMo 2's tokenizer, also known as dolma2.
name: allenai/OLMo-2-1124-7B
eos: "<|endoftext|>"
