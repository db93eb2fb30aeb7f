# @package _global_
# Samples in, the target model's hidden states out.
defaults:
  - /prep_keys/hidden_states
  - /backend: transformers
  - _self_

task: hidden_states
