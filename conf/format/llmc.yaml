# @package _global_
# llm.c and modded-nanogpt: shards behind a header of 256 int32.
format: llmc
