import queue

import grpc
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse
from tokenizers import Tokenizer

from tests.support.calls import error_info, read_all, refusal, request
from tests.support.processes import wait_until
from tests.support.scripted_executor import MAX_IN_FLIGHT
from tests.support.tiny_models import EOS_ID
from tokenloom.v1 import inference_pb2 as pb
from tokenloom.v1 import session_pb2, session_pb2_grpc
from tokenloom_common.failures import RequestError
from tokenloom_common.field_checks import MAX_MESSAGE_BYTES


def open_session(service, requests):
    return session_pb2_grpc.SessionServiceStub(service.channel).Open(iter(requests), timeout=60)


def numbered(count):
    return [session_pb2.OpenRequest(id=number, resume_queue={}) for number in range(1, count + 1)]


def test_tokenize_and_detokenize_agree_with_the_tokenizer(service, tiny_model):
    text = "the weaver 🧵<|im_end|>" * 200
    expected = Tokenizer.from_file(str(tiny_model / "tokenizer.json")).encode(text).ids
    assert service.inference.Tokenize(pb.TokenizeRequest(prompt={"text": text})).token_ids == expected
    decoded = service.inference.Detokenize(pb.DetokenizeRequest(token_ids=expected, keep_special_tokens=True))
    assert decoded.text == text


def test_list_models_joins_what_both_services_know(service, executor, tiny_model):
    executor.adapters[:] = ["b", "a"]
    (model,) = service.inference.ListModels(pb.ListModelsRequest()).models
    assert (model.name, model.context_length, model.eos_token_ids) == (str(tiny_model), 512, [EOS_ID])
    assert model.adapters == ["a", "b"] and model.reproducible
    assert len(model.limits.ListFields()) == len(pb.Limits.DESCRIPTOR.fields)


def test_reflection_describes_the_public_services(service):
    database = ProtoReflectionDescriptorDatabase(service.channel)
    assert {"tokenloom.v1.InferenceService", "tokenloom.v1.SessionService"} < set(database.get_services())
    assert database.FindFileContainingSymbol("google.rpc.ErrorInfo").name == "google/rpc/error_details.proto"


def test_reflection_also_answers_as_version_1(service):
    name = "grpc.reflection.v1.ServerReflection"
    asked = [ServerReflectionRequest(list_services=""), ServerReflectionRequest(file_containing_symbol=name)]
    reflect = service.channel.stream_stream(
        f"/{name}/ServerReflectionInfo",
        ServerReflectionRequest.SerializeToString,
        ServerReflectionResponse.FromString,
    )
    listed, described = reflect(iter(asked), timeout=30)
    assert {name, "tokenloom.v1.AdminService"} < {each.name for each in listed.list_services_response.service}
    assert b".grpc.reflection.v1.Server" in described.file_descriptor_response.file_descriptor_proto[0]


def test_what_is_not_built_is_refused_and_not_listed(service):
    image = {"chat": {"messages": [{"role": "user", "parts": [{"image": b"GIF89a"}]}]}}
    for method, asked in [
        ("Embed", pb.EmbedRequest(inputs=[{"text": "a"}], pooling=pb.POOLING_FIRST)),
        ("Embed", pb.EmbedRequest(inputs=[{"text": "a"}], prompt_name="query")),
        ("Generate", pb.GenerateRequest(prompt=image)),
        ("Rerank", pb.RerankRequest(query="a", documents=["b"])),
    ]:
        outcome, error = refusal(getattr(service.inference, method), asked)
        assert outcome[1] == "UNSUPPORTED" and error_info(error).metadata["request_id"]
    listed = set(service.inference.ListModels(pb.ListModelsRequest()).models[0].capabilities)
    assert listed >= {pb.CAPABILITY_GENERATE, pb.CAPABILITY_EMBED, pb.CAPABILITY_SESSIONS}
    assert not listed & {pb.CAPABILITY_RERANK, pb.CAPABILITY_IMAGES}


def test_score_encodes_continuations_alone_and_adds_pieces(service, executor):
    asked = pb.ScoreRequest(prompt={"text": "the"}, continuations=[{"text": "<|im_end|>"}], append_eos=True)
    (result,) = service.inference.Score(asked).results
    *plain, end = result.tokens
    assert b"".join(token.piece for token in plain) == b"<|im_end|>" and len(plain) > 1
    assert end.token_id == EOS_ID and end.top[0].piece


def test_messages_within_the_limit_pass_both_hops(service, executor):
    response = service.inference.Embed(pb.EmbedRequest(inputs=[{"tokens": {"ids": [4, 5]}}] * 600))
    assert response.ByteSize() > 4 << 20 and response.embeddings[599].values[-1] == 2
    assert executor.questions[-1].normalize

    large = session_pb2.OpenRequest(id=1, write_embeddings={"vectors": [{"values": [1.0] * (5 << 18)}]})
    assert [response.id for response in open_session(service, [large])] == [1]
    assert executor.session_requests[-1].request.ByteSize() > 5 << 20

    oversized = request(cache_salt="s" * MAX_MESSAGE_BYTES)
    assert refusal(service.inference.Generate, oversized)[0] == ("RESOURCE_EXHAUSTED", "")


@pytest.mark.parametrize(
    ("count", "size", "let_in"), [(50, 0, MAX_IN_FLIGHT), (3, 17 << 20, 2)], ids=["many", "large"]
)
def test_a_session_is_read_only_so_far_ahead_and_answered_in_full(service, executor, count, size, let_in):
    requests = [session_pb2.OpenRequest(id=n + 1, import_snapshot={"name": "x" * size}) for n in range(count)]
    before, executor.answering = len(executor.session_requests), False
    stream = open_session(service, requests)
    wait_until(lambda: len(executor.session_requests) - before >= let_in)
    # A round trip on the same link gives any excess the time to arrive.
    asked = len(executor.questions)
    embedding = service.inference.Embed.future(pb.EmbedRequest(inputs=[{"text": "after the session"}]))
    wait_until(lambda: len(executor.questions) > asked)
    assert len(executor.session_requests) - before == let_in
    executor.answering = True
    assert [response.id for response in stream] == list(range(1, count + 1))
    assert embedding.result().embeddings


@pytest.mark.parametrize("ending", ["CANCELLED", "CLOSED"])
def test_a_session_ends_with_the_reason_and_is_freed(service, executor, ending):
    requests = queue.SimpleQueue()
    requests.put(*numbered(1))
    stream = open_session(service, iter(requests.get, None))
    assert next(stream).id == 1
    if ending == "CANCELLED":
        stream.cancel()
    else:
        executor.end_sessions(RequestError(ending, "an operator closed it"))
    assert read_all(stream) == ([], ending)
    requests.put(None)
    wait_until(lambda: not executor.sessions)


def test_a_session_that_never_speaks_idles_out(service):
    requests = queue.SimpleQueue()
    with pytest.raises(grpc.RpcError) as caught:
        next(open_session(service, iter(requests.get, None)))
    requests.put(None)
    assert error_info(caught.value).reason == "IDLE"
