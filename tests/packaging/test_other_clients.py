"""The examples in each language, and the docs' grpcurl lines, against a real stack."""

import re
import shlex
import sys

import pytest

import tokenloom
from tests.support.processes import wait_until
from tests.support.tools import ROOT, output_of, tool


@pytest.mark.parametrize("language", ["python", "go", "typescript", "java"])
def test_an_example_streams_cancels_and_reads_a_reason(smol_stack, language):
    command = [sys.executable, "examples/basic.py"]
    if language != "python":
        for name in "go", "npm", "javac", "protoc-gen-go-grpc", "grpc_java_plugin":
            tool(name)
        output_of("make", "clients")
        command = [f"./examples/{language}/build/chat"]
    with tokenloom.Client(smol_stack.address) as client:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        expected = client.generate(question, temperature=0, max_tokens=30).text
    answer, story, refusal = output_of(*command, smol_stack.address).rsplit("\n", 3)[:3]
    assert answer == expected and "Paris" in answer
    assert re.fullmatch("story: cancell?ed", story.lower())
    assert refusal == "refused: BAD_FIELD stopping.max_tokens"
    wait_until(lambda: smol_stack.stats().held_pages == 0)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_grpcurl_lines_run(smol_stack, page):
    # A command goes on over a backslash, and over line ends inside quotes.
    lines = re.findall(r"^grpcurl ((?:'[^']*'|\\\n|[^'\n])*)", (ROOT / page).read_text(), re.MULTILINE)
    assert lines
    for line in lines:
        words = shlex.split(line.replace("\\\n", " "), comments=True)
        [place] = [i for i, word in enumerate(words) if re.fullmatch(r"(localhost|127\.0\.0\.1):50051", word)]
        words[place] = smol_stack.address
        output = output_of(tool("grpcurl"), *words)
        assert "FINISH_REASON_" in output if "/Generate" in words[-1] else output.strip()
