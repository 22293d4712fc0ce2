"""The real SmolVLM, with its own tokenizer, template and processor."""

import io

import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import AutoProcessor

from tests.support.processes import stack
from tests.support.vision_models import VisionReference, chat, logprob_gap, picture, saved
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.settings import FrontendSettings
from tokenloom_frontend.text.loading import load_text

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def inputs_of(processor, prompt):
    messages = [
        {
            "role": message.role,
            "content": [
                {"type": "image", "image": Image.open(io.BytesIO(part.image))}
                if part.image
                else {"type": "text", "text": part.text}
                for part in message.parts
            ],
        }
        for message in prompt.chat.messages
    ]
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def test_prompt_ids_are_those_of_transformers():
    ours, processor = load_text(FrontendSettings(model=MODEL)), AutoProcessor.from_pretrained(MODEL)
    wide, tall = saved(picture(300, 70)), saved(picture(100, 380))
    for prompt in (chat(["Hello"]), chat([wide, "What is it?\n"], ["A rug."], ["And this\n", tall, " one?"])):
        assert (
            ours.encode(prompt, "prompt", with_images=True).ids
            == inputs_of(processor, prompt)["input_ids"][0].tolist()
        )


@pytest.mark.large
@pytest.mark.timeout(900)
def test_logprobs_are_those_of_transformers():
    with get_sample_data("grace_hopper.jpg") as file:
        # A band across the face, which makes five crops and not seventeen.
        prompt = chat(
            [saved(Image.open(file).crop((0, 140, 512, 268)), "JPEG"), "What is the person wearing?"]
        )
    request = pb.GenerateRequest(
        prompt=prompt, sampling={"temperature": 0}, stopping={"max_tokens": 24}, logprobs=5
    )
    with stack(MODEL, "--kv-pages", 256) as service:
        answer = service.inference.Generate(request, timeout=600)
    inputs = inputs_of(AutoProcessor.from_pretrained(MODEL), prompt)
    (choice,) = answer.choices
    assert answer.usage.prompt_tokens == inputs["input_ids"].shape[1]
    gap = logprob_gap(choice, VisionReference(MODEL).logprobs(inputs, choice.token_ids))
    print(f"{choice.text!r} is within {gap:.4f}")
    assert gap < 0.1
