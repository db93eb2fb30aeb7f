# @package _global_
# A GGUF file in, float32 files out.
defaults:
  - /prep_keys/gguf_extract
  - /tensors: null
  - _self_

task: gguf_extract
