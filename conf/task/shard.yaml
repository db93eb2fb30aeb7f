# @package _global_
# A checkpoint in, shards and their index out.
defaults:
  - /prep_keys/shard
  - /shards: null
  - _self_

task: shard
