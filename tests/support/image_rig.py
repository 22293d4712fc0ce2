"""An engine in this process that reads images, and turns only when told to."""

import io
from functools import cache

import torch
from PIL import Image

from tests.support.toy_runner import Rig
from tests.support.vision_models import FEATURE_ID, chat, picture, saved
from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.settings import ExecutorSettings, FrontendSettings
from tokenloom_executor.assembly import load_runner
from tokenloom_frontend.text.loading import load_text
from tokenloom_kernels.cpu import CpuKernels

LARGE, SMALL = saved(picture(80, 80)), saved(picture(30, 20, 1))
text_model = cache(lambda folder: load_text(FrontendSettings(model=str(folder))))
cpu_kernels = cache(lambda: CpuKernels(1))


class ImageRig(Rig):
    def __init__(self, folder, kernels=None, policy="throughput", **settings):
        self.text = text_model(folder)
        settings = ExecutorSettings(model=str(folder), **{"kv_pages": 128} | settings)
        runner = load_runner(settings, kernels or cpu_kernels())
        super().__init__(runner, policy, len(self.text.pieces), speculate=settings.speculate)
        self.plans, submit = [], self.runner.submit
        self.runner.submit = lambda plan: self.plans.append(plan) or submit(plan)

    def ask(self, *parts, tokens=6, **fields):
        ids, processor = self.text.encode(chat(parts), "", with_images=True).ids, self.text.image_processor
        crops, end = [], 0
        for image in (Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)):
            count = processor.layout(image.size).crop_tokens
            for crop in processor.cut(image):
                slot, pixels = ids.index(FEATURE_ID, end), crop.tobytes()
                size = {"width": crop.width, "height": crop.height}
                crops.append({"slot": slot, "tokens": count, "digest": pixels, **size})
                self.send(pixels=[pixels[:100], pixels[100:]])
                end = slot + count
        sampling = {"seed": 1, "logit_bias": {FEATURE_ID: -100}}
        return self.generate(ids, tokens, crops=crops, sampling=sampling, logprobs=5, **fields)

    def answer(self, *parts, **fields):
        sequence = self.ask(*parts, **fields)
        self.settle()
        return self.outcome(sequence)

    def outcome(self, sequence):
        assert self.endings[sequence] == pb.FINISH_REASON_LENGTH
        return self.tokens[sequence], [
            (each.top_ids[:], each.top_logprobs[:]) for each in self.scores[sequence]
        ]

    @property
    def crops_begun(self):
        return sum(work.crop is not None for plan in self.plans for work in plan.tower_pieces)


def gap(outcome, expected):
    return max(
        float((row[ids] - torch.tensor(ours)).abs().max())
        for (ids, ours), row in zip(outcome[1], expected, strict=True)
    )


def expected(reference, outcome, *parts):
    return reference.logprobs(reference.inputs(chat(parts)), outcome[0])
