# @package _global_
# A rung of the scaling ladder. Every rung has the same val.
tokens: 10M
val_tokens: 5M
