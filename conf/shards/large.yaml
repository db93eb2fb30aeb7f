# @package _global_
# Few files, for large corpora.
shard_tokens: 1B
