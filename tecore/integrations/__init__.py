"""tecore inside PyTorch, transformers and vLLM. `import tecore` loads none of this."""
