# The root of every config. Keys and defaults come from the settings dataclasses, as `prep_keys`.
defaults:
  - hydra_defaults
  - prep_keys/common
  - task: null
  - layout: single
  - tracking: local
  - experiment: null
