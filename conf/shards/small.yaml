# @package _global_
# Shards that are quick to move about.
shard_tokens: 10M
shard_size: 500MB
