"""Tiny random checkpoints that read images, and what transformers makes of a chat with them."""

import io
import json
import re

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from tests.support.families import FEATURES
from tests.support.tiny_models import EOS_ID, SHAPES, VOCAB_SIZE, write_tokenizer
from tokenloom.v1 import inference_pb2 as pb

FAMILIES = ["idefics3", "qwen3_vl", "qwen3_5", "gemma3"]
FEATURE_ID = VOCAB_SIZE

_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
# The first is the one that features replace.
_TOKENS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES],
    "qwen3_vl": _QWEN_TOKENS,
    "qwen3_5": _QWEN_TOKENS,
    "qwen3_5_moe": _QWEN_TOKENS,
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
}
_WRITTEN = {"idefics3": "<image>", "gemma3": "<start_of_image>"}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif m.role == 'user' %}IMAGE{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_COLOURS = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.27, 0.26, 0.3]}
_SIGLIP = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 3, "hidden_size": 48, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 25}


def _config(family):
    text = {"vocab_size": VOCAB_SIZE + 16, "eos_token_id": EOS_ID, "pad_token_id": None}
    if family == "idefics3":
        # A tile has two pixels a side that are in no patch, as the larger SmolVLM's has.
        vision = _SIGLIP | {"image_size": 34, "patch_size": 4}
        return {"text_config": SHAPES["llama"] | text | {"model_type": "llama"}, "vision_config": vision}
    if family == "gemma3":
        # A crop has 400 patches, which is two bands, and 25 tokens, which is more than the window.
        vision = _SIGLIP | {"image_size": 60, "patch_size": 3}
        text = SHAPES["gemma3_text"] | FEATURES["gemma3_text"] | text | {"sliding_window": 20}
        return {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 25}
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    }
    if family == "qwen3_vl":
        text = SHAPES["qwen3"] | text | {"head_dim": 16, "num_hidden_layers": 3, "rope_parameters": rope}
        return {"text_config": text, "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}}
    rope["partial_rotary_factor"] = 0.5
    text = (
        SHAPES[f"{family}_text"]
        | FEATURES[f"{family}_text"]
        | text
        | {"head_dim": 32, "rope_parameters": rope}
    )
    return {"text_config": text | {"partial_rotary_factor": 0.5}, "vision_config": _QWEN_TOWER}


def image_processor(family, **changes):
    if family == "idefics3":
        settings = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 34}}
        return transformers.Idefics3ImageProcessorPil(**settings | _COLOURS | changes)
    if family == "gemma3":
        return transformers.Gemma3ImageProcessorPil(size={"height": 60, "width": 60}, **_COLOURS)
    settings = {"size": {"shortest_edge": 256, "longest_edge": 6400}, "patch_size": 4}
    return transformers.Qwen2VLImageProcessorPil(**settings | _COLOURS | changes)


def write_vision_model(folder, family):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_config(family))
    config.image_token_id = FEATURE_ID
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += torch.randn_like(parameter) * (0.12 if parameter.ndim >= 2 else 0.2)
            parameter -= 5 * name.endswith("A_log")
    model.save_pretrained(folder)
    image_processor(family).save_pretrained(folder)
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(_TOKENS[family])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = _TEMPLATE.replace("IMAGE", _WRITTEN.get(family, "<|vision_start|><|image_pad|><|vision_end|>"))
    settings = {"eos_token": "<|im_end|>", "chat_template": template, "tokenizer_class": "TokenizersBackend"}
    if family == "gemma3":
        names = ("image_token", "boi_token", "eoi_token")
        settings["extra_special_tokens"] = dict(zip(names, _TOKENS[family], strict=True))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def picture(width, height, seed=0):
    """Smooth, with detail at every place, so that a patch in the wrong place shows."""
    coarse = np.random.default_rng(seed).integers(0, 256, (-(-height // 5), -(-width // 5), 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def chat(*turns):
    """A prompt. Each turn is a list of texts and files' bytes, and they alternate from the user's on."""
    messages = [
        {
            "role": ("user", "assistant")[number % 2],
            "parts": [{"text" if isinstance(part, str) else "image": part} for part in turn],
        }
        for number, turn in enumerate(turns)
    ]
    return pb.Prompt(chat={"messages": messages})


class VisionReference:
    def __init__(self, name, dtype=torch.float32):
        self.model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).eval()
        self.family, self.tokenizer = self.model.config.model_type, AutoTokenizer.from_pretrained(name)
        self.images = type(image_processor(self.family)).from_pretrained(name)

    def inputs(self, prompt):
        messages, images = [], []
        for message in prompt.chat.messages:
            content = [{"type": part.WhichOneof("kind"), "text": part.text} for part in message.parts]
            messages.append({"role": message.role, "content": content})
            images += [Image.open(io.BytesIO(part.image)) for part in message.parts if part.image]
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        config, parts = self.model.config, (self.images, self.tokenizer)
        if self.family == "idefics3":
            side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
            processor = transformers.Idefics3Processor(*parts, image_seq_len=side**2)
        elif self.family == "gemma3":
            processor = transformers.Gemma3Processor(*parts, image_seq_length=config.mm_tokens_per_image)
        else:
            return self._qwen_inputs(text, images)
        return dict(processor(images=[images], text=[text], return_tensors="pt"))

    def _qwen_inputs(self, text, images):
        """Qwen3VLProcessor can't be made without torchvision, which it needs for videos."""
        pixels = self.images(images, return_tensors="pt")
        counts = iter((pixels["image_grid_thw"].prod(1) // self.images.merge_size**2).tolist())
        text = re.sub(r"<\|image_pad\|>", lambda found: found[0] * next(counts), text)
        ids = self.tokenizer(text, return_tensors="pt")["input_ids"]
        return {"input_ids": ids, "mm_token_type_ids": (ids == FEATURE_ID).int(), **pixels}

    @torch.no_grad()
    def logprobs(self, inputs, output):
        """[len(output), vocabulary]: the distribution that each output token was drawn from."""
        more, length = torch.tensor([list(output)]), inputs["input_ids"].shape[1]
        whole = {name: value for name, value in inputs.items() if name != "attention_mask"}
        for name in whole.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
            whole[name] = torch.cat([whole[name], more * (name == "input_ids")], 1)
        return self.model(**whole).logits[0, length - 1 : -1].float().log_softmax(-1)


def logprob_gap(choice, expected):
    """The largest, over the drawn tokens and their alternatives."""
    return max(
        abs(entry.logprob - float(row[entry.token_id]))
        for token, row in zip(choice.logprobs, expected, strict=True)
        for entry in (token, *token.top)
    )
