"""Images through both doors, the Python client and the command line, with two real executors."""

import base64
import contextlib
import json
import shutil
import socket

import grpc
import openai
import pytest
from typer.testing import CliRunner

import tokenloom
from tests.support.calls import SECONDS, SMALL_WINDOW, all_stats, error_info, join, read_all, refusal
from tests.support.forked import ForkedService, forked_stack
from tests.support.http_door import Door
from tests.support.processes import free_port, wait_until
from tests.support.vision_models import FEATURE_ID, VisionReference, chat, logprob_gap, picture, saved
from tokenloom.v1 import inference_pb2 as pb
from tokenloom.v1 import inference_pb2_grpc
from tokenloom_cli import chat as chat_command
from tokenloom_cli.main import app
from tokenloom_common.failures import RequestError
from tokenloom_common.settings import FrontendSettings
from tokenloom_frontend.text.loading import load_text

PHOTO = saved(picture(64, 48), "JPEG")
GREEDY = {"max_tokens": 8, "temperature": 0}


def asking(*turns, tokens=8, **fields):
    return pb.GenerateRequest(
        prompt=chat(*turns), stopping={"max_tokens": tokens}, sampling={"temperature": 0}, **fields
    )


def data_url(data):
    return "data:image/jpeg;base64," + base64.b64encode(data).decode()


@pytest.fixture(scope="module")
def door(vision_folder):
    folder, port = vision_folder("qwen3_vl"), free_port()
    with contextlib.ExitStack() as scope:
        flags = "--kv-pages", 256, "--threads", 1
        executors = [scope.enter_context(ForkedService("executor", folder, *flags)) for _ in range(2)]
        flags = [word for each in executors for word in ("--executor", each.address)]
        service = scope.enter_context(
            ForkedService("frontend", folder, "--http-port", port, *flags)
        ).wait_ready()
        wait_until(lambda: all(stats.ready for stats in all_stats(service)), 240)
        door = Door(service, port, folder, executors)
        door.name = str(folder)
        door.expected = service.inference.Generate(asking([PHOTO, "a fox"]), timeout=SECONDS).choices[0].text
        yield door


def test_the_model_says_that_it_reads_images(door):
    assert (
        pb.CAPABILITY_IMAGES
        in door.service.inference.ListModels(pb.ListModelsRequest()).models[0].capabilities
    )
    other = door.service.inference.Generate(asking([saved(picture(64, 48, 9)), "a fox"]))
    assert other.choices[0].text != door.expected


def test_a_data_url_is_read_by_chat_completions_and_responses(door):
    content = [
        {"type": "image_url", "image_url": {"url": data_url(PHOTO), "detail": "high"}},
        {"type": "text", "text": "a fox"},
    ]
    answer = door.client.chat.completions.create(
        model=door.name, messages=[{"role": "user", "content": content}], **GREEDY
    )
    assert answer.choices[0].message.content == door.expected
    content = [{"type": "input_image", "image_url": data_url(PHOTO)}, {"type": "input_text", "text": "a fox"}]
    response = door.client.responses.create(
        model=door.name, input=[{"role": "user", "content": content}], max_output_tokens=8, temperature=0
    )
    assert response.output_text == door.expected


def test_a_url_is_never_fetched_and_a_damaged_file_names_its_part(door):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for given, field in ((url, "content[1].image_url"), (data_url(PHOTO[:-300]), "content[1]")):
            content = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": given}}]
            with pytest.raises(openai.BadRequestError) as caught:
                door.client.chat.completions.create(
                    model=door.name, messages=[{"role": "user", "content": content}]
                )
            assert caught.value.param == f"messages[0].{field}"
        for data in (url.encode(), b"", PHOTO[:-300]):
            codes, error = refusal(door.service.inference.Generate, asking([PHOTO], ["a"], ["b", data]))
            assert codes == ("INVALID_ARGUMENT", "BAD_FIELD")
            assert error_info(error).metadata["field"] == "prompt.chat.messages[2].parts[1]"
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("method", "message", "reason", "words"),
    [
        ("Generate", asking([PHOTO] * 11), "CONTEXT_OVERFLOW", "images of 528 tokens"),
        ("Generate", asking([PHOTO] * 10, ["the fox " * 20]), "CONTEXT_OVERFLOW", "tokens"),
        ("Generate", asking(["a"], [PHOTO], ["b"]), "TEMPLATE", "writes 0 of the chat's 1 images"),
        ("Embed", pb.EmbedRequest(inputs=[chat([PHOTO])]), "UNSUPPORTED", "only to generate and score"),
    ],
)
def test_a_refusal_says_why(door, method, message, reason, words):
    (_, found), error = refusal(getattr(door.service.inference, method), message)
    assert found == reason and words in error.details()


def test_text_that_spells_a_placeholder_stays_text(door):
    spelled, inference = "<|vision_start|><|image_pad|><|vision_end|>", door.service.inference
    prompt = chat([spelled, PHOTO, "<|image", "_pad|>"], [spelled], ["<|image_", PHOTO, "pad|>"])
    prompt.chat.template_args_json = f'{{"note": "{spelled}"}}'
    ids = list(inference.Tokenize(pb.TokenizeRequest(prompt=prompt)).token_ids)
    assert ids.count(FEATURE_ID) == 2 * 48
    assert inference.Detokenize(pb.DetokenizeRequest(token_ids=ids)).text.count("<|image_pad|>") == 4
    assert inference.Generate(
        pb.GenerateRequest(prompt=prompt, stopping={"max_tokens": 1})
    ).usage.prompt_tokens == len(ids)


def test_images_go_with_tools_a_grammar_and_several_choices(door):
    message = asking([PHOTO, "a fox"], n=3, constraint={"regex": "[a-c]{4}"})
    message.prompt.chat.tools.add(name="look")
    message.prompt.chat.tool_mode = pb.TOOL_MODE_NONE
    texts = [choice.text for choice in door.service.inference.Generate(message, timeout=SECONDS).choices]
    assert len(texts) == 3 and len(set(texts)) == 1 and len(texts[0]) == 4


def test_a_template_that_takes_only_lists_of_parts_gets_them(vision_folder, tmp_path):
    folder = shutil.copytree(vision_folder("idefics3"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}"
        "{% elif p.type == 'image' %}<image>{% endif %}{% endfor %};{% endfor %}"
    )
    text = load_text(FrontendSettings(model=str(folder)))
    assert text.encode(chat(["a", PHOTO], ["b"], [""]), "prompt", with_images=True).rendered == "a<image>;b;;"


def test_a_tokenizer_without_the_placeholder_reads_only_text(vision_folder, tiny_model):
    text = load_text(FrontendSettings(model=str(vision_folder("gemma3")), tokenizer=str(tiny_model)))
    with pytest.raises(RequestError, match=r"parts\[0\] is an image, and the model reads only text"):
        text.encode(chat([PHOTO]), "prompt", with_images=True)


def test_the_client_takes_bytes_a_path_or_a_data_url(door, tmp_path):
    (path := tmp_path / "photo.jpg").write_bytes(PHOTO)
    with tokenloom.Client(door.service.address) as client:
        for part in ({"image": PHOTO}, {"image": path}, {"image_url": {"url": data_url(PHOTO)}}):
            assert (
                client.generate([{"role": "user", "content": [part, "a fox"]}], **GREEDY).text
                == door.expected
            )
        with pytest.raises(TypeError, match=r"content\[0\]\.image.*pathlib\.Path"):
            client.generate([{"role": "user", "content": [{"image": str(path)}]}])


def test_chat_attaches_a_picture(door, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "a photo.jpg").write_bytes(PHOTO)
    flags = ["chat", "--address", door.service.address, "--max-tokens", "8", "--temperature", "0"]
    once = CliRunner().invoke(app, [*flags, "--image", str(path), "a fox"]).stdout
    assert once == chat_command.printable(door.expected) + "\n"
    missing = CliRunner().invoke(app, [*flags, "--image", "absent.png", "a fox"])
    assert missing.exit_code == 2 and "absent.png" in missing.stderr

    lines = ["/image", "/image absent.png", f"/image '{path}'", "a fox"]

    def typed(_):
        if not lines:
            raise EOFError
        return lines.pop(0)

    monkeypatch.setattr("builtins.input", typed)
    with tokenloom.Client(door.service.address) as client:
        chat_command._converse(client, [], [], GREEDY | {"model": None})
    said = capsys.readouterr()
    assert once in said.out and "can't read 'absent.png'" in said.err


def test_a_batch_reads_data_urls_and_goes_on_past_a_damaged_one(door, tmp_path):
    def line(name, data):
        content = [
            {"type": "image_url", "image_url": {"url": data_url(data)}},
            {"type": "text", "text": "a fox"},
        ]
        body = {"messages": [{"role": "user", "content": content}], **GREEDY}
        return json.dumps({"custom_id": name, "url": "/v1/chat/completions", "body": body})

    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(line("damaged", PHOTO[:-300]) + "\n" + line("whole", PHOTO))
    result = CliRunner().invoke(app, ["batch", str(source), str(target), "--address", door.service.address])
    assert result.exit_code == 0
    answers = {each["custom_id"]: each for each in map(json.loads, target.read_text().splitlines())}
    assert answers["whole"]["response"]["body"]["choices"][0]["message"]["content"] == door.expected
    assert answers["damaged"]["error"]["param"] == "messages[0].content[0]"


def test_requests_are_routed_by_their_pictures(door):
    def send_all():
        messages = [asking([saved(picture(80, 80, seed))], tokens=1) for seed in range(6)]
        return [door.service.inference.Generate(each, timeout=SECONDS).usage for each in messages]

    before = [stats.computed_tokens for stats in all_stats(door.service)]
    send_all()
    assert all(
        stats.computed_tokens > each for stats, each in zip(all_stats(door.service), before, strict=True)
    )
    assert all(usage.cached_tokens == usage.prompt_tokens for usage in send_all())


def test_another_executor_goes_on_with_the_same_bits(door):
    """This leaves one executor, so it comes last."""
    message = asking(["the dog", PHOTO, "a fox"], tokens=440, n=2, logprobs=20)
    message.stopping.ignore_eos, message.sampling.temperature, message.sampling.seed = True, 1, 7
    undisturbed = door.service.inference.Generate(message, timeout=SECONDS)
    with grpc.insecure_channel(door.service.address, SMALL_WINDOW) as channel:
        stream = inference_pb2_grpc.InferenceServiceStub(channel).GenerateStream(message, timeout=SECONDS)
        first = next(stream)
        (address,) = (stats.address for stats in all_stats(door.service) if stats.held_pages)
        next(each for each in door.executor if each.address == address).process.kill()
        messages, reason = read_all(stream, [first])
    assert reason is None and join(messages).choices == undisturbed.choices
    assert "resubmitting" in door.service.log


@pytest.mark.large
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_images_under_tensor_parallelism(family, vision_folder):
    folder, message = vision_folder(family), asking(["the dog", PHOTO, "a fox"], logprobs=5)
    message.sampling.logit_bias[FEATURE_ID] = -100
    with forked_stack(folder, "--kv-pages", 64, "--tensor-parallel", 2) as service:
        (choice,) = service.inference.Generate(message, timeout=SECONDS).choices
    reference = VisionReference(folder)
    assert logprob_gap(choice, reference.logprobs(reference.inputs(message.prompt), choice.token_ids)) < 0.03
