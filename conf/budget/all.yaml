# @package _global_
# The whole source.
tokens: all
val_tokens: 5M
