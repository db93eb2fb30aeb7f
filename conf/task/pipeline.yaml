# @package _global_
# Runs named steps in order.
defaults:
  - /prep_keys/pipeline
  - _self_

task: pipeline
