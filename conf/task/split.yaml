# @package _global_
# Related checkpoints in, their shared and own parts out.
defaults:
  - /prep_keys/split
  - /recipe: ming
  - /variants: null
  - _self_

task: split
