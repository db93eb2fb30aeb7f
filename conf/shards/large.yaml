# @package _global_
# Few files, for large corpora and models.
shard_tokens: 1B
shard_size: 50GB
