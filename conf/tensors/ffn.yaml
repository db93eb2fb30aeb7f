# @package _global_
# The feed-forward tensors, experts included, in every block.
patterns: ['re:ffn|mlp|feed_forward']
