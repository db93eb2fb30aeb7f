# The root of every configuration. Keys and defaults come from the settings dataclasses, as `prep_keys`.
defaults:
  - prep_keys/common
  - _self_
  - task: null
  - layout: single
  - tracking: local
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

task: null

hydra:
  output_subdir: null  # its files would hold the overrides, passwords included
  job:
    name: prep
    chdir: false
