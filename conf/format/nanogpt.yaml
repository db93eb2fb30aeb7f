# @package _global_
# nanoGPT's train.bin and val.bin.
format: nanogpt
