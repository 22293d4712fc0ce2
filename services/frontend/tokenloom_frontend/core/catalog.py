"""The models that this frontend serves."""

import asyncio
import dataclasses
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from tokenloom.v1 import inference_pb2
from tokenloom_common import executor_pb2
from tokenloom_common.capabilities import OF_DECODERS, require_capability
from tokenloom_common.failures import RequestError, StartupError, bad_field
from tokenloom_common.settings import FrontendSettings
from tokenloom_frontend.executors.dialer import Dialer
from tokenloom_frontend.executors.discovery import Target, targets_by_model
from tokenloom_frontend.executors.pool import ExecutorPool
from tokenloom_frontend.executors.routing import ExecutorRouter, PrefixRouter
from tokenloom_frontend.text.loading import load_text
from tokenloom_frontend.text.model import TextModel

_REFUSAL_CHECK_SECONDS = 0.5


class ServedModel:
    """Its properties raise NOT_READY until they are known."""

    def __init__(
        self, settings: FrontendSettings, targets: list[Target], on_change: Callable[[], None]
    ) -> None:
        self.name = settings.served_model_name or settings.model
        self.settings = settings
        router = PrefixRouter() if settings.routing == "prefix" else ExecutorRouter()
        self.pool = ExecutorPool(targets, router, on_change)
        self._text: TextModel | None = None

    @property
    def text(self) -> TextModel:
        if self._text is None:
            raise RequestError("NOT_READY", f"the tokenizer of model {self.name!r} is still loading")
        return self._text

    @property
    def welcome(self) -> executor_pb2.Welcome:
        if self.pool.welcome is None:
            raise self.not_ready()
        return self.pool.welcome

    @property
    def info(self) -> inference_pb2.Model:
        return self.welcome.model

    @property
    def capabilities(self) -> Sequence[inference_pb2.Capability]:
        """The kinds of call that it takes."""
        return self.info.capabilities or OF_DECODERS

    @property
    def embedding_size(self) -> int:
        return self.welcome.embedding_size or self.info.hidden_size

    @property
    def generates(self) -> bool:
        return inference_pb2.CAPABILITY_GENERATE in self.capabilities

    @property
    def input_length(self) -> int:
        """The most tokens of one input to Embed or Rerank. Its makers may have set less than the context."""
        settings, context = self.text.retrieval, self.info.context_length
        return min(
            context, settings.max_tokens or (not self.generates and settings.tokenizer_limit) or context
        )

    @property
    def listed_length(self) -> int:
        """The length that a client should cut its input to."""
        return self.info.context_length if self.generates else self.input_length

    def require(self, capability: inference_pb2.Capability) -> None:
        require_capability(capability, self.capabilities, self.name)

    def piece(self, token_id: int) -> bytes:
        """The output layer may have spare rows, and they stand for no text."""
        pieces = self.text.pieces
        return pieces[token_id] if token_id < len(pieces) else b""

    def not_ready(self) -> RequestError:
        return RequestError("NOT_READY", f"no executor of model {self.name!r} is ready")

    async def stats(self) -> list[executor_pb2.GetStatsResponse]:
        answers = await asyncio.gather(*(peer.stats() for peer in self.pool.peers.values()))
        for answer in answers:
            answer.stats.model = self.name
        return answers

    async def run(self, make_dialer: Callable[[FrontendSettings, TextModel], Dialer]) -> None:
        loaded: Future[TextModel] = Future()
        # A daemon, so that a long download can't hold up an exit.
        threading.Thread(target=self._load, args=[loaded], daemon=True).start()
        self._text = await asyncio.wrap_future(loaded)
        # Or every full collection would walk the vocabulary, with every stream waiting.
        gc.freeze()
        await self.pool.run(make_dialer(self.settings, self._text))

    def _load(self, loaded: Future[TextModel]) -> None:
        if loaded.set_running_or_notify_cancel():
            try:
                loaded.set_result(load_text(self.settings))
            except BaseException as error:
                loaded.set_exception(error)


class Catalog:
    def __init__(self, settings: FrontendSettings, on_change: Callable[[], None]) -> None:
        """`on_change` is called when an executor becomes ready, or stops being so."""
        # The flags about text are those of --model.
        plain = dataclasses.replace(
            settings, served_model_name=None, tokenizer=None, chat_template=None, tool_format="auto"
        )
        self._models: dict[str, ServedModel] = {}
        for name, targets in targets_by_model(settings).items():
            own = (
                settings if name == settings.model else dataclasses.replace(plain, model=name, revision=None)
            )
            model = ServedModel(own, targets, on_change)
            if self._models.setdefault(model.name, model) is not model:
                raise StartupError(
                    f"--served-model-name is {name!r}, which an --executor gives another model"
                )

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models.values())

    def find(self, name: str) -> ServedModel:
        if not name and len(self._models) == 1:
            return next(iter(self))
        if name in self._models:
            return self._models[name]
        served = ", ".join(self._models)
        if not name:
            raise bad_field("model", f"must be set, to one of {served}")
        raise RequestError("MODEL", f"model {name[:256]!r} isn't served here, only {served}", field="model")

    async def watch_start(self) -> None:
        """Until some model is served, a refusal stops the process. After that it would cut callers off."""
        while all(model.pool.welcome is None for model in self):
            for model in self:
                model.pool.check_refusals()
            await asyncio.sleep(_REFUSAL_CHECK_SECONDS)

    async def stats(self) -> list[executor_pb2.GetStatsResponse]:
        by_model = await asyncio.gather(*(model.stats() for model in self))
        return [answer for answers in by_model for answer in answers]
