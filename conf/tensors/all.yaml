# @package _global_
# Every tensor.
patterns: ['*']
