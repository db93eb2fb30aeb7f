# @package _global_
# Count a corpus's documents, bytes and tokens by any column.
defaults:
  - /prep_keys/stats
  - /dataset: null
  - /tokenizer: gpt2
  - _self_

task: stats
