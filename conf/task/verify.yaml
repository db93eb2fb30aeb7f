# @package _global_
# Checks every artifact under a folder.
defaults:
  - /prep_keys/verify
  - _self_

task: verify
