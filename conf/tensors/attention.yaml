# @package _global_
# The attention's tensors, in every block.
patterns: ['re:attn|attention']
