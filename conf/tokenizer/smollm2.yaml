# SmolLM2's 49,152 tokens, with the delimiter of its base models.
name: HuggingFaceTB/SmolLM2-135M
eos: "<|endoftext|>"
