# @package _global_
# 3B GPT-2 tokens of FineWeb-Edu, and 5M for val, as nanoGPT reads them.
defaults:
  - override /task: tokenize
  - override /dataset: fineweb_edu
  - override /budget: 3b

out: data/fineweb
