# GPT-2's 50,257 tokens, as nanoGPT and llm.c use them.
name: gpt2
