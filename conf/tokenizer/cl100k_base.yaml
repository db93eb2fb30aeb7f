# GPT-4's 100,277 tokens, through tiktoken.
name: cl100k_base
