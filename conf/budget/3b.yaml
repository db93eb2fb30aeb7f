# @package _global_
# A rung of the scaling ladder. Every rung has the same val.
tokens: 3B
val_tokens: 5M
