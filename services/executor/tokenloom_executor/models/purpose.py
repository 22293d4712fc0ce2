"""What a checkpoint is for: generating, embedding or reranking."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.capabilities import OF_DECODERS
from tokenloom_common.failures import StartupError
from tokenloom_common.model_files import ModelFiles
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.layers.classifier import Classifier
from tokenloom_executor.models.encoder import Encoder
from tokenloom_executor.models.model import Model
from tokenloom_executor.models.pooling import named_pooler, read_modules, read_pooler
from tokenloom_executor.pooling import Pooler
from tokenloom_executor.weights.checkpoint import Checkpoint
from tokenloom_executor.weights.config import Config, ConfigError, Count


class _PurposeConfig(Config):
    architectures: list[str] = Field(default_factory=list)
    # From a GGUF file.
    pooling_mode: str | None = None


class _ClassifierConfig(Config):
    id2label: dict[str, Any] = Field(default_factory=dict)
    num_labels: Count = 2
    pad_token_id: int | None = None


class Purpose:
    """Its methods are called in order, as the model loads."""

    def __init__(self, files: ModelFiles, values: Mapping[str, Any], family: type[Model]) -> None:
        config = _PurposeConfig.parse(values)
        self._files, self._causal = files, not issubclass(family, Encoder)
        self._modules = read_modules(files, self._causal)
        self._pooler = named_pooler(config.pooling_mode, self._causal)
        classifies = any(name.endswith("ForSequenceClassification") for name in config.architectures)
        self._head = _ClassifierConfig.parse(values) if classifies and not self._modules else None
        self._classifier: Classifier | None = None
        self.unused_tensors = None if self._head else family.classifier_tensors

    def prepare(self, model: Model, settings: ExecutorSettings) -> None:
        """Adds a reranker's head to the model's layers."""
        if head := self._head:
            if (labels := len(head.id2label) or head.num_labels) > 2:
                raise ConfigError(f"id2label has {labels} labels, and a reranker has one or two")
            self._classifier = model.classifier(labels, head.pad_token_id)
        elif self._modules:
            self._pooler = read_pooler(self._files, self._modules, model.embedding.hidden_size, self._causal)
        for_decoders = {
            "--adapter-dir": settings.adapter_dir is not None,
            "--speculate": settings.speculate is not None,
            "--tensor-parallel": settings.tensor_parallel > 1,
        }
        if not self._causal and (flags := [flag for flag, given in for_decoders.items() if given]):
            raise StartupError(f"{flags[0]} is for decoders, and {settings.model!r} is an encoder")

    def capabilities(self, model: Model, checkpoint: Checkpoint) -> tuple[pb.Capability, ...]:
        if self._classifier:
            model.embedding.make_head_optional(checkpoint)
            return (pb.CAPABILITY_RERANK,)
        generates = self._causal and (not self._modules or model.embedding.make_head_optional(checkpoint))
        return OF_DECODERS if generates else (pb.CAPABILITY_EMBED,)

    @property
    def pooler(self) -> Pooler:
        return self._classifier.pooler if self._classifier else self._pooler
