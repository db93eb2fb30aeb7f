# @package _global_
# Score variants of a model against the original: size, perplexity and KL divergence.
defaults:
  - /prep_keys/evaluate
  - /dataset: null
  - _self_

task: evaluate
