# Gemma 3's tokenizer, which is gated. Its models also expect tokenizer.bos=true.
name: google/gemma-3-1b-pt
eos: "<eos>"
