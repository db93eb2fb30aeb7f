# @package _global_
# Dolma's shards, which OLMo-core reads.
format: olmo
