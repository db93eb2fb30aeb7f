# @package _global_
# Chats in, token ids and loss masks out.
defaults:
  - /prep_keys/samples
  - /dataset: null
  - _self_

task: samples
