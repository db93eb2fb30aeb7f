# @package _global_
# The token, position and other embeddings.
patterns: ['re:embd|embed|token_types']
