# @package _global_
# Two corpora tokenized, then blended 70 to 30, deduplicated and shuffled.
defaults:
  - override /task: pipeline

steps:
  first:
    task: tokenize
    dataset: fineweb_edu
    tokens: 750M
  second:
    task: tokenize
    dataset: dclm
    tokens: 350M
  blend:
    task: mix
    inputs: ["${steps.first.out}", "${steps.second.out}"]
    weights: [0.7, 0.3]
    tokens: 1B
    dedup: true
    shuffle: true
