"""Access to inputs: HTTP, the Hugging Face hub, object stores and local files, read in byte ranges."""
