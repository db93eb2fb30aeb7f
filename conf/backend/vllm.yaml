# Asks a running vLLM server, at backend.url.
name: vllm
