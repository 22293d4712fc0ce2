"""LoRA adapters: PEFT folders, loaded on first use into memory that the kernels read."""

from tokenloom_executor.adapters.arena import Lease
from tokenloom_executor.adapters.store import AdapterStore

__all__ = ["AdapterStore", "Lease"]
