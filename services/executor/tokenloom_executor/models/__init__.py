"""Model code: families describe a checkpoint, and one decoder runs it on any kernel set."""

from tokenloom_executor.models.loading import checkpoint_dtype, load_model

__all__ = ["checkpoint_dtype", "load_model"]
