# Runs the model in this process.
name: transformers
