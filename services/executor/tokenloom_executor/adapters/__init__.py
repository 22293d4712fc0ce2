"""LoRA adapters: PEFT folders, loaded on first use into memory that the kernels read."""
