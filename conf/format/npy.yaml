# @package _global_
# build-nanogpt's .npy shards.
format: npy
