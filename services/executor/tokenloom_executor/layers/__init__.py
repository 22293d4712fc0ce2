"""What model families are built from. Each layer declares, loads and shards its own weights."""

from tokenloom_executor.layers.attention import Attention
from tokenloom_executor.layers.base import Scope, StepContext
from tokenloom_executor.layers.embedding import TokenEmbedding
from tokenloom_executor.layers.mlp import Mlp
from tokenloom_executor.layers.norm import LayerNorm, RmsNorm
from tokenloom_executor.layers.rotary import Rotary

__all__ = ["Attention", "LayerNorm", "Mlp", "RmsNorm", "Rotary", "Scope", "StepContext", "TokenEmbedding"]
