# @package _global_
# Chats as samples, and the target model's hidden states for each. Name the chats as steps.samples.dataset=...
defaults:
  - override /task: pipeline

steps:
  samples:
    task: samples
    model: HuggingFaceTB/SmolLM2-135M-Instruct
  states:
    task: hidden_states
    input: ${steps.samples.out}
