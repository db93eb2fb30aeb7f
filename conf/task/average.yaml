# @package _global_
# Merge checkpoints by their mean, an EMA, SLERP, task arithmetic, TIES or DARE.
defaults:
  - /prep_keys/average
  - _self_

task: average
