# @package _global_
# A checkpoint in bf16 and int8_convrot, and each of them as shards.
defaults:
  - override /task: pipeline

steps:
  variants:
    task: convert
    input: HuggingFaceTB/SmolLM2-135M-Instruct
    name: model
  bf16:
    task: shard
    input: ${steps.variants.out}/${steps.variants.name}_bf16.safetensors
    shard_size: 5GB
  int8_convrot:
    task: shard
    input: ${steps.variants.out}/${steps.variants.name}_int8_convrot.safetensors
    shard_size: ${steps.bf16.shard_size}
