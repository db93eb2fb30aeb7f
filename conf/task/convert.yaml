# @package _global_
# Merge adapters into a checkpoint, and cast or quantise it for vLLM, transformers, llama.cpp or ComfyUI.
defaults:
  - /prep_keys/convert
  - /variants: null
  - /calibration: null
  - /shards: null
  - _self_

task: convert
