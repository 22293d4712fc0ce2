"""The routes that run no model: /v1/models, and vLLM's /tokenize and /detokenize."""

import time

from pydantic import Field

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError, bad_field
from tokenloom_frontend.core.catalog import Catalog
from tokenloom_frontend.openai.backend import InferenceBackend, served_names
from tokenloom_frontend.openai.bodies import Json, Many, RequestBody, Uint32, unsupported
from tokenloom_frontend.openai.chat import MESSAGE_RENAMINGS, ChatTurn, MessageFields
from tokenloom_frontend.openai.exchange import Exchange, spelled, token_ids

_STARTED = int(time.time())


class ModelsExchange(Exchange):
    """Lists the models and their adapters, or describes one."""

    schema, rpc = RequestBody, "ListModels"

    async def answer(self, backend: InferenceBackend) -> Json:
        listed: pb.ListModelsResponse = await backend.call("ListModels", pb.ListModelsRequest())
        models = {model.name: model for model in listed.models}
        cards = {
            name: {
                "id": name,
                "object": "model",
                "created": _STARTED,
                "owned_by": "tokenloom",
                "root": adapter or model,
                "parent": model if adapter else None,
                "max_model_len": models[model].context_length,
                "vocab_size": models[model].vocab_size,
            }
            for name, (model, adapter) in served_names(listed).items()
        }
        if not self.model:
            return {"object": "list", "data": list(cards.values())}
        if self.model not in cards:
            raise RequestError("MODEL", f"model {self.model[:256]!r} isn't served here", field="model")
        return cards[self.model]


class TokenizeBody(MessageFields, RequestBody):
    prompt: str | None = None
    messages: Many[ChatTurn] = Field(default=[])
    add_special_tokens: bool | None = Field(None, description="Default: true for a prompt, else false.")
    return_token_strs: bool = False


class TokenizeExchange(Exchange):
    """Gives the ids that a prompt or a chat would run as."""

    schema, rpc = TokenizeBody, "Tokenize"

    def __init__(self, body: TokenizeBody, request_id: str, catalog: Catalog) -> None:
        super().__init__(body, request_id)
        if (body.prompt is not None) == bool(body.messages):
            raise bad_field("prompt", "or messages must be given, and not both")
        self._prompt = pb.Prompt(text=body.prompt)
        self.renamings = [(r"^prompt\.text", "prompt")]
        if body.messages:
            if body.add_special_tokens:
                raise unsupported("add_special_tokens", "a chat has those that its template writes")
            body.write_messages(self._prompt.chat)
            body.write_chat(self._prompt.chat)
            self.renamings = MESSAGE_RENAMINGS
        self._bare = body.add_special_tokens is False and not body.messages
        self._spells = body.return_token_strs
        self._catalog = catalog

    async def answer(self, backend: InferenceBackend) -> Json:
        name, _ = await backend.resolve(self.model)
        ids = await token_ids(backend, name, self._prompt)
        if self._bare:
            ids = await self._without_added(ids, name, backend)
        model = self._catalog.find(name)

        def spell() -> list[str]:
            return [model.piece(token_id).decode(errors="replace") for token_id in ids]

        return {
            "count": len(ids),
            "max_model_len": model.listed_length if model.pool.welcome else None,
            "tokens": ids,
            "token_strs": await backend.offload(len(ids), spell) if self._spells else None,
        }

    async def _without_added(self, ids: list[int], model: str, backend: InferenceBackend) -> list[int]:
        """The tokenizer adds what it gives for no text, unless the text spells it."""
        added = await token_ids(backend, model, pb.Prompt(text=""))
        count = max(count for count in range(len(added) + 1) if ids[:count] == added[:count])
        leading, trailing, text = added[:count], added[count:], self._prompt.text
        if leading and not text.startswith(await spelled(backend, model, leading)):
            ids = ids[len(leading) :]
        if trailing and not text.endswith(await spelled(backend, model, trailing)):
            ids = ids[: -len(trailing)]
        return ids


class DetokenizeBody(RequestBody):
    tokens: Many[Uint32]


class DetokenizeExchange(Exchange):
    """Gives the text of ids, special tokens included."""

    schema, rpc = DetokenizeBody, "Detokenize"

    def __init__(self, body: DetokenizeBody, request_id: str) -> None:
        super().__init__(body, request_id)
        self._ids = body.tokens
        self.renamings = [("^token_ids", "tokens")]

    async def answer(self, backend: InferenceBackend) -> Json:
        name, _ = await backend.resolve(self.model)
        return {"prompt": await spelled(backend, name, self._ids)}
