# @package _global_
# The shards of llm.c's FineWeb.
shard_tokens: 100M
