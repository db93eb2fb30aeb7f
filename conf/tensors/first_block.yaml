# @package _global_
# Everything in block 0.
patterns: ['re:(^|\.)(blk|\w*blocks|layers)\.0\.']
