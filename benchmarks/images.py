"""Time to the first token with one image: through the server, and transformers in this process."""

import argparse
import io
import shlex
import statistics
import threading
import time
import uuid
from itertools import pairwise

import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import tokenloom
from benchmarks.cpu.rounds import header, row
from tests.support.processes import stack
from tokenloom_kernels.cpu.threads import usable_cores

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = "What is in this picture?", "Which colours can you see?"


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ask(client, photo, question, salt):
    messages = [{"role": "user", "content": [{"image": photo}, question]}]
    return client.generate(messages, max_tokens=1, temperature=0, cache_salt=salt)


def transformers_run(size):
    """In fp32, from the file's bytes on."""
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).eval()
    processor = AutoProcessor.from_pretrained(MODEL, size={"longest_edge": size})
    content = [{"type": "image"}, {"type": "text", "text": QUESTIONS[0]}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def run(photo, **options):
        inputs = processor(images=[Image.open(io.BytesIO(photo))], text=text, return_tensors="pt", **options)
        model.generate(**inputs, max_new_tokens=1, do_sample=False)

    return run


def longest_gap(client, photo):
    """Between the tokens of a stream, while another request's image goes through the tower."""
    other = threading.Thread(target=ask, args=[client, photo, QUESTIONS[0], uuid.uuid4().hex])
    times = []
    with client.stream("Once upon a time", max_tokens=4000, ignore_eos=True) as stream:
        for _ in stream:
            if not times:
                other.start()
            times.append(time.perf_counter())
            if not other.is_alive():
                break
    other.join()
    return max(later - earlier for earlier, later in pairwise(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", type=int, default=2048, help="the side that the image is enlarged to")
    parser.add_argument("--flags", type=shlex.split, default=[], help="for Tokenloom")
    options = parser.parse_args()
    torch.set_num_threads(usable_cores())
    with get_sample_data("grace_hopper.jpg") as file:
        photo = file.read()
    theirs = transformers_run(options.size)
    theirs(photo, do_image_splitting=False)
    flags = "--device", "cpu", "--log-level", "warning", "--image-size", options.size, *options.flags
    with stack(MODEL, *flags) as service, tokenloom.Client(service.address) as client:

        def one_round():
            salt = uuid.uuid4().hex
            ours = [timed(lambda each=each: ask(client, photo, each, salt)) for each in QUESTIONS]
            return *ours, timed(lambda: theirs(photo))

        rounds = [one_round() for _ in range(options.rounds)]
        gap = longest_gap(client, photo)
    first, again, peer = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(each[2] / each[0] for each in rounds)
    header(
        "Tokenloom", "transformers", "Ratio", "The same image, another question", "Longest gap in a stream"
    )
    repeated = f"{again:.3f} s, or {again / first:.1%}"
    row(f"{first:.2f} s", f"{peer:.2f} s", f"{ratio:.2f}", repeated, f"{gap:.2f} s")


if __name__ == "__main__":
    main()
