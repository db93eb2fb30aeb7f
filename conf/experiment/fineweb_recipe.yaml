# @package _global_
# FineWeb's recipe, from the WARC files of one crawl to GPT-2 token shards.
# Run it as: prep experiment=fineweb_recipe steps.clean.dataset=my/crawl steps.clean.block_urls=my/domains.txt out=data/web
defaults:
  - override /task: pipeline

steps:
  clean:
    task: clean
    on_error: skip # every crawl has broken pages
    language: en
    language_model: https://dl.fbaipublicfiles.com/fasttext/supervised-models/lid.176.bin
    language_threshold: 0.65
    filters: [gopher_repetition, gopher_quality, c4, fineweb]
    c4:
      end_punctuation: false
    redact: [email, ip]
    dedup: near
    threshold: 0.75 # which FineWeb's 14 bands of 8 hashes aim at
  tokens:
    task: tokenize
    dataset:
      path: ${steps.clean.out}
    format: datatrove
