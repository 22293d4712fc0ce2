"""The memory behind recurrent states, and how many of them there are."""

from dataclasses import replace

from tokenloom_common.failures import StartupError
from tokenloom_common.settings import ExecutorSettings
from tokenloom_executor.cache.recurrent import RecurrentSpec
from tokenloom_executor.layers.base import StepContext
from tokenloom_executor.models.model import Model
from tokenloom_executor.running.buffers import Mirror

# A draft model runs only a few sequences at a time.
DRAFT_STATES = 64
# By default: enough for a request's checkpoints and drafts beside a few others, or half of that if memory is
# short, and no more than the pages and this many sequences have use for.
_FEW = 16
_SEQUENCES = 256
_MOST_BY_DEFAULT = 1 << 16


class RecurrentStates:
    """One float32 tensor, in which a state of all layers is one contiguous row. The last stays zero."""

    def __init__(self, model: Model, count: int, max_rows: int) -> None:
        layers, kernels = model.recurrent_layers, model.scope.kernels
        self.tensor = kernels.new_states(count + 1, state_bytes(model) // 4)
        parts = self.tensor.split_with_sizes([layer.state_size for layer in layers], 1)
        self._by_layer = dict(zip(layers, parts, strict=True))
        self._mirror = Mirror(2 * max_rows, kernels.device)

    def stage(self, sources: list[int], targets: list[int], size: int) -> None:
        """Takes each row's states, for a step that is padded to `size` rows."""
        host = self._mirror.next_host()
        host[: len(sources)], host[size : size + len(targets)] = sources, targets
        self._mirror.upload(0, 2 * size)

    def added_to(self, step: StepContext) -> StepContext:
        sources, targets = self._mirror.device[: 2 * len(step.batch.tokens)].view(2, -1)
        batch = replace(step.batch, state_sources=sources, state_targets=targets)
        return step._replace(batch=batch, states=self._by_layer)


def state_bytes(model: Model | None) -> int:
    return 4 * sum(layer.state_size for layer in model.recurrent_layers) if model else 0


def recurrent_spec(model: Model, count: int, page_bytes: int) -> RecurrentSpec | None:
    if not (size := state_bytes(model)):
        return None
    return RecurrentSpec(count, 1 << ((size - 1) // page_bytes).bit_length())


def choose_state_count(
    settings: ExecutorSettings, model: Model, page_bytes: int, budget: int, free: int
) -> int:
    """By default they take up to `budget` bytes of the `free` ones."""
    if not (size := state_bytes(model)):
        return 0
    useful = (settings.kv_pages or budget // page_bytes) * page_bytes // max(size, page_bytes) + _SEQUENCES
    fewest = max(_FEW // 2, min(_FEW, free // 3 // size))
    count = settings.recurrent_states or max(fewest, min(budget // size, useful, _MOST_BY_DEFAULT))
    if count * size > free:
        raise StartupError(
            f"{count} recurrent states need {count * size >> 20} MiB, and {max(0, free) >> 20} MiB are free: "
            "lower --recurrent-states"
        )
    return count
