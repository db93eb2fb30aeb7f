# Qwen 3's tokenizer, with the delimiter of its base models, not the chat models' <|im_end|>.
name: Qwen/Qwen3-0.6B-Base
eos: "<|endoftext|>"
