# @package _global_
# Megatron's .bin and .idx.
format: megatron
