# GPT-4o's 200,019 tokens, through tiktoken.
name: o200k_base
