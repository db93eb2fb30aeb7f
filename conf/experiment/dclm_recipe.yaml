# @package _global_
# DCLM-Baseline's recipe, from WARC files to GPT-NeoX token shards.
# Run it as: prep experiment=dclm_recipe steps.clean.dataset=my/crawl steps.clean.block_urls=my/domains.txt out=data/web
defaults:
  - override /task: pipeline

steps:
  clean:
    task: clean
    on_error: skip # every crawl has broken pages
    language: en
    language_model: https://dl.fbaipublicfiles.com/fasttext/supervised-models/lid.176.bin
    language_threshold: 0.65
    filters: [gopher_quality, gopher_repetition, refinedweb]
    gopher_quality:
      min_alphabetic_words: "off" # refinedweb has DCLM's form of this rule
    dedup: near
    threshold: 0.8
  quality: # a step of its own, since DCLM scores what is left after its deduplication
    task: clean
    dataset:
      path: ${steps.clean.out}
    annotate:
      quality:
        model: hf://mlfoundations/fasttext-oh-eli5/openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train.bin
        label: hq
    keep: quality >= 0.018112
  tokens:
    task: tokenize
    dataset:
      path: ${steps.quality.out}
    tokenizer: gpt_neox
    format: npy
