# @package _global_
# Records in MLflow the artifacts that it lacks.
defaults:
  - /prep_keys/sync
  - _self_

task: sync
