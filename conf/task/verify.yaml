# @package _global_
# Checks every artifact under a folder.
defaults:
  - /prep_keys/verify
  - /tokenizer: null
  - _self_

task: verify
