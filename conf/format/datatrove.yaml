# @package _global_
# datatrove's .ds shards, which nanotron reads.
format: datatrove
