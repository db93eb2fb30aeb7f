# @package _global_
# A sweep of four arms: a corpus with no filter, with each of two and with both, tokenized with one val.
# Run it as: prep experiment=filter_ablation steps.clean.dataset=my/corpus steps.tokens.val_dataset=my/held_out
defaults:
  - override /task: pipeline

steps:
  clean:
    task: clean
    dedup: near
  tokens:
    task: tokenize
    dataset:
      path: ${steps.clean.out}
    val_dataset: ???

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      steps.clean.filters: "[],[gopher_quality],[gopher_repetition],[gopher_quality,gopher_repetition]"
