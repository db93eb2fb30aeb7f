# @package _global_
# Train a byte-level BPE tokenizer on a corpus.
defaults:
  - /prep_keys/train_tokenizer
  - /dataset: null
  - _self_

task: train_tokenizer
