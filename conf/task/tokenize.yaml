# @package _global_
# Text in, token files out.
defaults:
  - /prep_keys/tokenize
  - /dataset: null
  - /tokenizer: gpt2
  - /budget: null
  - /format: nanogpt
  - /shards: null
  - _self_

task: tokenize
