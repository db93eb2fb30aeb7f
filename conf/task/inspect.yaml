# @package _global_
# Describes a file, an artifact or a tree of them.
defaults:
  - /prep_keys/inspect
  - /tokenizer: null
  - _self_

task: inspect
