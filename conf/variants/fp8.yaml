# @package _global_
# F8_E4M3 with one scale a weight.
variants: fp8
