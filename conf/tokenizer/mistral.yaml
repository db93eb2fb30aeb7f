# Mistral 7B v0.3's tokenizer. Its models also expect tokenizer.bos=true.
name: mistralai/Mistral-7B-v0.3
eos: "</s>"
