# @package _global_
# Finished token files in, a blend of them out.
defaults:
  - /prep_keys/mix
  - /budget: null
  - /format: nanogpt
  - /shards: null
  - _self_

task: mix
