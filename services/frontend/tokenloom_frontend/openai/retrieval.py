"""/v1/embeddings, and /v1/rerank in the shape that Cohere's and Jina's clients use."""

import base64
from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np
import orjson
from pydantic import Field

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import bad_field
from tokenloom_frontend.openai.backend import InferenceBackend
from tokenloom_frontend.openai.bodies import BodyPart, Json, Many, Positive, Prompts, QueuedBody, unsupported
from tokenloom_frontend.openai.exchange import Exchange, prompt_messages
from tokenloom_frontend.openai.logprobs import fragment


class EmbeddingsBody(QueuedBody):
    neutral: ClassVar[Json] = {"add_special_tokens": True}

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = Field(None, description="Keep this many leading values, then normalize.")
    truncate: bool = Field(False, description="Cut an input that is too long, in place of an error.")
    prompt_name: str = Field("", description="One of the checkpoint's own prefixes, such as `query`.")


class EmbeddingsExchange(Exchange):
    """Gives each input a vector of unit length."""

    schema, rpc = EmbeddingsBody, "Embed"

    def __init__(self, body: EmbeddingsBody, request_id: str) -> None:
        super().__init__(body, request_id)
        self._as_base64 = body.encoding_format == "base64"
        self._request = pb.EmbedRequest(
            inputs=prompt_messages(body.input, "input"),
            dimensions=body.dimensions,
            truncate=body.truncate,
            prompt_name=body.prompt_name,
            priority=body.level,
            cache_salt=body.cache_salt,
            request_id=request_id,
        )
        self.renamings = [(r"^inputs(\[\d+\])?.*", "input" if isinstance(body.input, str) else r"input\1")]

    async def answer(self, backend: InferenceBackend) -> Json:
        self._request.model = await _base_model(self.model, backend)
        response: pb.EmbedResponse = await backend.call("Embed", self._request)
        tokens = response.usage.prompt_tokens
        return {
            "object": "list",
            "model": self._request.model or await _only_model(backend),
            "data": await backend.offload(response.ByteSize(), lambda: self._data(response)),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _data(self, response: pb.EmbedResponse) -> list[Json]:
        data: list[Json] = []
        for index, vector in enumerate(response.embeddings):
            values = np.array(vector.values, "<f4")
            if self._as_base64:
                embedding: object = base64.b64encode(values.tobytes()).decode()
            else:
                # As float32, which takes half the digits.
                embedding = fragment(values, orjson.OPT_SERIALIZE_NUMPY)
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        return data


class RerankDocument(BodyPart):
    text: str


class RerankBody(QueuedBody):
    neutral: ClassVar[Json] = {"rank_fields": ["text"]}
    advice: ClassVar[dict[str, str]] = dict.fromkeys(("truncation", "max_chunks_per_doc"), "set truncate")

    query: str
    documents: Many[str | RerankDocument]
    top_n: Positive | None = None
    return_documents: bool = True
    truncate: bool = Field(False, description="Cut a pair that is too long, in place of an error.")
    max_tokens_per_doc: Positive | None = Field(
        None, description="Stands for `truncate`. It can't be less than the model's length."
    )


class CohereRerankBody(RerankBody):
    truncate: bool = Field(True, description="Cut a pair that is too long, as Cohere's own service does.")


class RerankExchange(Exchange):
    """Orders documents by their relevance to a query."""

    schema, rpc = RerankBody, "Rerank"

    def __init__(self, body: RerankBody, request_id: str) -> None:
        super().__init__(body, request_id)
        if body.cache_salt:
            raise unsupported("cache_salt", "Rerank has no salt")
        self._returns_documents, self._document_limit = body.return_documents, body.max_tokens_per_doc
        self._request = pb.RerankRequest(
            query=body.query,
            documents=[each if isinstance(each, str) else each.text for each in body.documents],
            top_n=body.top_n,
            truncate=body.truncate or bool(body.max_tokens_per_doc),
            priority=body.level,
            request_id=request_id,
        )

    async def answer(self, backend: InferenceBackend) -> Json:
        self._request.model = await _base_model(self.model, backend)
        if self._document_limit:
            await _check_document_limit(self._document_limit, self._request.model, backend)
        response: pb.RerankResponse = await backend.call("Rerank", self._request)
        results: list[Json] = [{"index": r.index, "relevance_score": r.score} for r in response.results]
        for result in results if self._returns_documents else ():
            result["document"] = {"text": self._request.documents[result["index"]]}
        tokens = response.usage.prompt_tokens
        return {
            "id": f"rerank-{self.request_id}",
            "model": self._request.model or await _only_model(backend),
            "results": results,
            # Jina's clients read the first, and Cohere's the second.
            "usage": {"total_tokens": tokens},
            "meta": {"tokens": {"input_tokens": tokens}},
        }


class CohereRerankExchange(RerankExchange):
    """Orders documents by their relevance to a query, and cuts those that are too long."""

    schema = CohereRerankBody


async def _listed(backend: InferenceBackend) -> Sequence[pb.Model]:
    response: pb.ListModelsResponse = await backend.call("ListModels", pb.ListModelsRequest())
    return response.models


async def _only_model(backend: InferenceBackend) -> str:
    return (await _listed(backend))[0].name


async def _check_document_limit(limit: int, name: str, backend: InferenceBackend) -> None:
    for model in await _listed(backend):
        if name in ("", model.name) and limit < model.context_length:
            advice = f"pairs are only cut to the model's {model.context_length} tokens, so give at least that"
            raise unsupported("max_tokens_per_doc", advice)


async def _base_model(name: str, backend: InferenceBackend) -> str:
    model, adapter = await backend.resolve(name)
    if adapter:
        raise bad_field("model", f"is an adapter, and only generation takes one: use {model!r}")
    return model
