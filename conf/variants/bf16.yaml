# @package _global_
# Every floating tensor as bfloat16.
variants: bf16
