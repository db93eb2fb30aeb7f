# @package _global_
# Shards or several checkpoints in, one file out.
defaults:
  - /prep_keys/merge
  - _self_

task: merge
