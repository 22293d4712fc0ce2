"""Reads settings and tensors from safetensors, GGUF or a seed. It knows no model family."""
