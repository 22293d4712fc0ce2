"""Where a model's settings and tensors come from: safetensors, GGUF or a seed."""
