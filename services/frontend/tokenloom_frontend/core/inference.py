"""The calls of InferenceService."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import Message

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import MAX_MESSAGE_BYTES, check_ids
from tokenloom_frontend.core import limits, requests, retrieval
from tokenloom_frontend.core.call import Call, Caller, Writer
from tokenloom_frontend.core.catalog import Catalog, ServedModel
from tokenloom_frontend.core.gate import Gate
from tokenloom_frontend.core.images import attach_images
from tokenloom_frontend.core.jobs.generation import GenerateJob
from tokenloom_frontend.core.jobs.pacer import Pacer
from tokenloom_frontend.core.jobs.unary import UnaryJob
from tokenloom_frontend.core.records import ModelRequest
from tokenloom_frontend.core.tenants import Account
from tokenloom_frontend.text.limits import check_count

Answer = TypeVar("Answer", bound=Message)

_NEEDED: dict[type, pb.Capability] = {
    pb.EmbedRequest: pb.CAPABILITY_EMBED,
    pb.RerankRequest: pb.CAPABILITY_RERANK,
}


class InferenceCalls:
    def __init__(self, catalog: Catalog, gate: Gate) -> None:
        self._catalog = catalog
        self._gate = gate
        self._workers = gate.workers
        self._pacer = Pacer()

    async def generate(self, request: pb.GenerateRequest, caller: Caller) -> pb.GenerateResponse:
        with self._gate.admit(caller, "Generate", request.request_id) as call:
            generation = await self._prepare(request, call, None)
            response = pb.GenerateResponse()
            with generation:
                await generation.next(response)
            if generation.error is not None:
                if not request.return_partial:
                    raise generation.error
                call.facts.failure = generation.error.reason
                response.failure.CopyFrom(generation.error.to_failure())
            return response

    async def generate_stream(self, request: pb.GenerateRequest, caller: Caller, writer: Writer) -> None:
        with self._gate.admit(caller, "GenerateStream", request.request_id) as call:
            generation = await self._prepare(request, call, self._pacer)
            with generation:
                last = False
                while not last:
                    response = pb.GenerateStreamResponse()
                    last = await generation.next(response)
                    await call.write(writer, response)
            if generation.error is not None:
                raise generation.error

    async def score(self, request: pb.ScoreRequest, caller: Caller) -> pb.ScoreResponse:
        with self._gate.admit(caller, "Score", request.request_id) as call:
            model = self._begin(request, call)
            scoring = await self._workers.read(request, requests.scoring, model, call)
            pixels = await attach_images(request.prompt.chat, scoring, model, call, self._workers)
            job = UnaryJob(model, call, scoring, pixels)
            response = (await job.run()).score
            await self._workers.build(job.answer_bytes, lambda: _add_pieces(response, model))
            return response

    async def embed(self, request: pb.EmbedRequest, caller: Caller) -> pb.EmbedResponse:
        with self._gate.admit(caller, "Embed", request.request_id) as call:
            model = self._begin(request, call)
            work = await self._workers.read(request, retrieval.embedding, model, call)
            return (await UnaryJob(model, call, work).run()).embed

    async def rerank(self, request: pb.RerankRequest, caller: Caller) -> pb.RerankResponse:
        with self._gate.admit(caller, "Rerank", request.request_id) as call:
            model = self._begin(request, call)
            work = await self._workers.read(request, retrieval.reranking, model, call)
            return retrieval.ranking((await UnaryJob(model, call, work).run()).embed, request.top_n)

    async def tokenize(self, request: pb.TokenizeRequest, caller: Caller) -> pb.TokenizeResponse:
        with self._gate.admit(caller, "Tokenize") as call:
            model = self._catalog.find(request.model)
            return await self._answer(request, _tokenize, model, call)

    async def detokenize(self, request: pb.DetokenizeRequest, caller: Caller) -> pb.DetokenizeResponse:
        with self._gate.admit(caller, "Detokenize") as call:
            model = self._catalog.find(request.model)
            return await self._answer(request, _detokenize, model, call)

    async def list_models(self, request: pb.ListModelsRequest, caller: Caller) -> pb.ListModelsResponse:
        with self._gate.admit(caller, "ListModels", kind="look"):
            known = [model for model in self._catalog if model.pool.welcome is not None]
            if not known:
                raise RequestError("NOT_READY", "no executor has been ready yet")
            described = await asyncio.gather(*(_describe(model, caller.account) for model in known))
            return pb.ListModelsResponse(models=described)

    def _begin(self, request: ModelRequest, call: Call) -> ServedModel:
        model = self._catalog.find(request.model)
        call.facts.describe(request, model.name)
        model.require(_NEEDED.get(type(request), pb.CAPABILITY_GENERATE))
        # Its job checks again. This spares a tenant that is over its quota the work on the text.
        call.account.check_tokens()
        return model

    async def _answer(
        self, request: Message, work: Callable[..., Answer], model: ServedModel, call: Call
    ) -> Answer:
        """For a call that needs no executor."""
        call.facts.model = model.name
        response = await self._workers.read(request, work, model)
        # It is held as a message and as bytes until the client has read it.
        call.holding.grow(2 * response.ByteSize())
        return response

    async def _prepare(self, request: pb.GenerateRequest, call: Call, pacer: Pacer | None) -> GenerateJob:
        self._pacer.note_call()
        model = self._begin(request, call)
        work, assemblers = await self._workers.read(request, requests.generation, model, call)
        if pacer is None:
            limits.check_answer_size(work, len(assemblers), model.info)
        await assemblers[0].ready()
        pixels = await attach_images(request.prompt.chat, work, model, call, self._workers)
        return GenerateJob(model, call, work, assemblers, pacer, self._workers, pixels)


def _add_pieces(response: pb.ScoreResponse, model: ServedModel) -> None:
    for result in response.results:
        for token in result.tokens:
            for entry in (token, *token.top):
                entry.piece = model.piece(entry.token_id)


def _vocab_size(model: ServedModel) -> int:
    """Text needs no executor."""
    return model.info.vocab_size if model.pool.welcome else len(model.text.pieces)


def _tokenize(request: pb.TokenizeRequest, model: ServedModel) -> pb.TokenizeResponse:
    check_count("prompt", len(request.prompt.tokens.ids), limits.MAX_IDS, "ids")
    check_ids(request.prompt.tokens.ids, _vocab_size(model), "prompt")
    limits.check_chats([request.prompt], "prompt")
    encoded = model.text.encode(request.prompt, "prompt", limits.MAX_IDS, with_images=True)
    return pb.TokenizeResponse(token_ids=encoded.ids, rendered=encoded.rendered)


def _detokenize(request: pb.DetokenizeRequest, model: ServedModel) -> pb.DetokenizeResponse:
    check_count("token_ids", len(request.token_ids), limits.MAX_INPUT_TOKENS, "ids")
    check_ids(request.token_ids, _vocab_size(model), "token_ids")
    return pb.DetokenizeResponse(text=model.text.decode(request.token_ids, request.keep_special_tokens))


async def _describe(model: ServedModel, account: Account) -> pb.Model:
    described = pb.Model()
    described.CopyFrom(model.info)
    described.name = model.name
    described.eos_token_ids[:] = model.text.eos_ids
    described.fingerprints[:] = model.pool.fingerprints
    described.context_length = model.listed_length
    if model.generates:
        images = [pb.CAPABILITY_IMAGES] if model.text.image_processor and model.welcome.reads_images else []
        described.capabilities[:] = sorted([*model.capabilities, *model.text.capabilities, *images])
    described.limits.max_message_bytes = MAX_MESSAGE_BYTES
    described.limits.max_choices = limits.MAX_CHOICES
    described.limits.max_inputs = limits.MAX_INPUTS
    # A request may land on any executor, so this promises only what all of them keep.
    welcomes = [peer.tokens.welcome for peer in model.pool.ready if peer.tokens.welcome]
    described.reproducible &= all(welcome.model.reproducible for welcome in welcomes)
    adapters = [set(found.adapters) for found in (await model.pool.discover()).values()]
    described.adapters[:] = sorted(filter(account.may_use, set.intersection(*adapters))) if adapters else []
    return described
