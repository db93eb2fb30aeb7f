# FineWeb-Edu, the sample of 9.95B GPT-2 tokens.
path: HuggingFaceFW/fineweb-edu
name: sample-10BT
