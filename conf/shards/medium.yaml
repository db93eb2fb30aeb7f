# @package _global_
# Shards of the usual size.
shard_tokens: 100M
shard_size: 5GB
