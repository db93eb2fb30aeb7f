# FineWeb, the sample of about 10B GPT-2 tokens. `dataset.name=default` is all of it.
path: HuggingFaceFW/fineweb
name: sample-10BT
