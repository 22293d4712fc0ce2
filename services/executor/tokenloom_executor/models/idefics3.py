"""Idefics 3 and SmolVLM: Llama behind a SigLIP tower."""

from typing import Literal

from tokenloom_executor.models.config import DecoderConfig
from tokenloom_executor.models.llama import Llama
from tokenloom_executor.models.vision.siglip import Idefics3Tower
from tokenloom_executor.weights.config import Count, LayerCount


class Idefics3TextConfig(DecoderConfig):
    unsupported = ("qk_layer_norms", "rope_interleaved")
    model_type: Literal["llama"] = "llama"
    # The published configs leave out whatever equals these.
    hidden_size: Count = 4096
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Count = 32


class Idefics3(Llama):
    config_class = Idefics3TextConfig
    multimodal = True
    tower_class = Idefics3Tower
    unused_tensors = Idefics3Tower.own_tensors
