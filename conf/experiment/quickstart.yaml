# @package _global_
# A first run: tokenizes a short text that ships with prep.
defaults:
  - override /task: tokenize
  - override /dataset: quickstart

val_tokens: 100
val_every: 5
