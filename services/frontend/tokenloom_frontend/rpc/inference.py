"""InferenceService."""

import asyncio

from tokenloom.internal.failures import RequestError
from tokenloom.internal.field_checks import check_ids
from tokenloom.internal.transport import MAX_MESSAGE_BYTES
from tokenloom.v1 import inference_pb2 as pb
from tokenloom.v1 import inference_pb2_grpc
from tokenloom_frontend.catalog import Catalog, ServedModel
from tokenloom_frontend.jobs.generation import Generation
from tokenloom_frontend.jobs.pacer import Pacer
from tokenloom_frontend.jobs.question import Question
from tokenloom_frontend.rpc import limits, requests
from tokenloom_frontend.rpc.call import Call, Context
from tokenloom_frontend.rpc.gate import Gate
from tokenloom_frontend.text.limits import check_count
from tokenloom_frontend.workers import Workers


class InferenceService(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, catalog: Catalog, gate: Gate) -> None:
        self._catalog = catalog
        self._gate = gate
        self._workers = Workers()
        self._pacer = Pacer()

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._gate.admit(context, "Generate", request.request_id) as call:
            generation = await self._prepare(request, call, None)
            response = pb.GenerateResponse()
            with generation:
                await generation.next(response)
            if generation.error is not None:
                if not request.return_partial:
                    raise generation.error
                call.failure = generation.error.reason
                response.failure.CopyFrom(generation.error.to_failure())
            return response

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        async with self._gate.admit(context, "GenerateStream", request.request_id) as call:
            generation = await self._prepare(request, call, self._pacer)
            with generation:
                last = False
                while not last:
                    response = pb.GenerateStreamResponse()
                    last = await generation.next(response)
                    await call.write(response)
            if generation.error is not None:
                raise generation.error

    async def Score(self, request: pb.ScoreRequest, context: Context) -> pb.ScoreResponse:
        async with self._gate.admit(context, "Score", request.request_id) as call:
            model = self._catalog.find(request.model)
            work = await self._workers.admit(request, lambda: requests.scoring(request, model, call))
            response = (await Question(model, call, work).ask()).score
            call.usage = response.usage
            await self._workers.run(response.ByteSize(), lambda: _add_pieces(response, model))
            return response

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with self._gate.admit(context, "Embed", request.request_id) as call:
            model = self._catalog.find(request.model)
            work = await self._workers.admit(request, lambda: requests.embedding(request, model, call))
            response = (await Question(model, call, work).ask()).embed
            call.usage = response.usage
            return response

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._gate.admit(context, "Tokenize"):
            model = self._catalog.find(request.model)
            return await self._workers.admit(request, lambda: _tokenize(request, model))

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with self._gate.admit(context, "Detokenize"):
            model = self._catalog.find(request.model)
            return await self._workers.admit(request, lambda: _detokenize(request, model))

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        async with self._gate.admit(context, "ListModels", kind="look"):
            known = [model for model in self._catalog if model.pool.welcome is not None]
            if not known:
                raise RequestError("NOT_READY", "no executor has been ready yet")
            return pb.ListModelsResponse(models=await asyncio.gather(*map(_describe, known)))

    async def _prepare(self, request: pb.GenerateRequest, call: Call, pacer: Pacer | None) -> Generation:
        model = self._catalog.find(request.model)
        work, assemblers = await self._workers.admit(
            request, lambda: requests.generation(request, model, call)
        )
        if pacer is None:
            limits.check_answer_size(work, len(assemblers), model.info)
        return Generation(model, call, work, assemblers, pacer)


def _add_pieces(response: pb.ScoreResponse, model: ServedModel) -> None:
    for result in response.results:
        for token in result.tokens:
            for entry in (token, *token.top):
                entry.piece = model.piece(entry.token_id)


def _vocab_size(model: ServedModel) -> int:
    """Text needs no executor."""
    return model.info.vocab_size if model.pool.welcome else len(model.text.pieces)


def _tokenize(request: pb.TokenizeRequest, model: ServedModel) -> pb.TokenizeResponse:
    check_ids(request.prompt.tokens.ids, _vocab_size(model), "prompt")
    encoded = model.text.encode(request.prompt, "prompt")
    return pb.TokenizeResponse(token_ids=encoded.ids, rendered=encoded.rendered)


def _detokenize(request: pb.DetokenizeRequest, model: ServedModel) -> pb.DetokenizeResponse:
    check_count("token_ids", len(request.token_ids), limits.MAX_INPUT_TOKENS, "ids")
    check_ids(request.token_ids, _vocab_size(model), "token_ids")
    return pb.DetokenizeResponse(text=model.text.decode(request.token_ids, request.keep_special_tokens))


async def _describe(model: ServedModel) -> pb.Model:
    described = pb.Model()
    described.CopyFrom(model.info)
    described.name = model.name
    described.eos_token_ids[:] = model.text.eos_ids
    described.limits.max_message_bytes = MAX_MESSAGE_BYTES
    described.limits.max_choices = limits.MAX_CHOICES
    described.limits.max_inputs = limits.MAX_INPUTS
    # A request may land on any executor, so this promises only what all of them keep.
    welcomes = [peer.tokens.welcome for peer in model.pool.ready if peer.tokens.welcome]
    described.reproducible &= all(welcome.model.reproducible for welcome in welcomes)
    adapters = [set(answer.adapters) for answer in await model.stats() if answer.stats.ready]
    described.adapters[:] = sorted(set.intersection(*adapters)) if adapters else []
    return described
