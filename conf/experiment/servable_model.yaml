# @package _global_
# A training checkpoint and an adapter as a release: bf16, fp8, 4 bits and GGUF, evaluated against bf16.
# Run it as: prep experiment=servable_model steps.merged.input=my/model steps.merged.lora=my/adapter steps.small.calibration=my/corpus steps.evaluate.dataset=my/held_out out=release
defaults:
  - override /task: pipeline

steps:
  merged:
    task: convert
    input: HuggingFaceTB/SmolLM2-135M-Instruct
    variants: bf16
    save_as: model
  quantised:
    task: convert
    input: ${steps.merged.out}/bf16
    variants: fp8_dynamic
  small:
    task: convert
    input: ${steps.merged.out}/bf16
    variants: [w4a16, gguf_q8_0, gguf_q4_k_m]
    name: model
  evaluate:
    task: evaluate
    reference: ${steps.merged.out}/bf16
    input:
      - ${steps.merged.out}
      - ${steps.quantised.out}
      - ${steps.small.out}
    dataset: quickstart
    max_kl: 0.5
