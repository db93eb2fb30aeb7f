# @package _global_
# A checkpoint in, its variants out.
defaults:
  - /prep_keys/convert
  - /variants: null
  - /shards: null
  - _self_

task: convert
