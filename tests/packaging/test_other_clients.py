"""The examples in each language, and the docs' grpcurl lines, against a real stack."""

import os
import re
import shlex
import sys

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.rpc import error_details_pb2, status_pb2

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


def test_the_recipe_works_outside_the_clone_and_gives_the_standard_details(tmp_path):
    tool("protoc-gen-go-grpc")
    [recipe] = re.findall(r"```sh\n(mkdir -p protos.*?)```", (ROOT / "docs/api.md").read_text(), re.S)
    output_of("sh", "-ec", recipe, cwd=tmp_path, env={**os.environ, "TOKENLOOM": str(ROOT)})
    assert {"inference_grpc.pb.go", "error_info.pb.go"} <= {
        path.name for path in tmp_path.glob("gen/**/*.go")
    }

    output_of("buf", "build", "protos", "-o", "all.binpb", cwd=tmp_path)
    files = FileDescriptorSet.FromString((tmp_path / "all.binpb").read_bytes()).file
    ours = {
        message.name: message
        for file in files
        if file.package == "google.rpc"
        for message in file.message_type
    }
    for standard in status_pb2.Status, error_details_pb2.ErrorInfo, error_details_pb2.RetryInfo:
        fields = [(field.name, field.number, field.type) for field in standard.DESCRIPTOR.fields]
        assert [(field.name, field.number, field.type) for field in ours[standard.__name__].field] == fields
