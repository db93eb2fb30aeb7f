# @package _global_
# int8 with one scale a row.
variants: int8
