"""docs/api.md against the protos and the code, and docs/client.md against a real stack."""

import re

from tests.support.tools import ROOT
from tokenloom.v1 import admin_pb2, common_pb2, inference_pb2, session_pb2
from tokenloom_common import field_checks
from tokenloom_frontend.core import limits as core_limits
from tokenloom_frontend.text import limits as text_limits
from tokenloom_kernels.layout import MAX_TOP_LOGPROBS

API = (ROOT / "docs/api.md").read_text()


def section(title, page=API):
    return page.split(f"\n## {title}\n")[1].split("\n## ")[0]


def test_every_rpc_field_and_enum_value_is_described():
    names = {field.name for field in session_pb2.OpenRequest.DESCRIPTOR.oneofs_by_name["command"].fields}
    for module in admin_pb2, inference_pb2, session_pb2:
        names |= {
            rpc.name for service in module.DESCRIPTOR.services_by_name.values() for rpc in service.methods
        }
    for module in admin_pb2, common_pb2, inference_pb2:
        for message in module.DESCRIPTOR.message_types_by_name.values():
            names |= {field.name for part in [message, *message.nested_types] for field in part.fields}
        for enum in module.DESCRIPTOR.enum_types_by_name.values():
            names |= {value.name for value in enum.values if value.number}
    described = set(re.findall(r"`(\w+)`", API + (ROOT / "docs/limits.md").read_text()))
    assert names - described == {"key", "value"}, "but for the two halves of a map"


def test_the_errors_are_those_of_the_protos():
    table = re.findall(
        r"^//   ([A-Z_]+) +([A-Z_, ]+)", (ROOT / "protos/tokenloom/v1/common.proto").read_text(), re.M
    )
    promised = {(code, reason) for code, reasons in table for reason in re.findall(r"\w+", reasons)}
    rows = re.findall(r"^\| ([A-Z_]+) \|(.*?)\|", section("Errors"), re.M)
    assert {
        (code, reason) for code, reasons in rows for reason in re.findall(r"`(\w+)`", reasons)
    } == promised
    assert ("UNAVAILABLE", "DRAINING") in promised


def test_the_limits_are_those_of_the_code():
    limits = [MAX_TOP_LOGPROBS]
    for module in field_checks, core_limits, text_limits:
        limits += [value for name, value in vars(module).items() if name.startswith("MAX_")]
    table = section("Requests", (ROOT / "docs/limits.md").read_text())
    stated = [int(text.replace(",", "")) for text in re.findall(r"\| ([\d,]+) \|$", table, re.M)]
    assert sorted(stated) == sorted(limits)


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, path, anchor)


def test_the_client_page_runs(smol_stack, capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/client.md").read_text(), re.S))
    assert set(re.findall(r"Client\(([^,)]*)", code)) == {'"127.0.0.1:50051"'}
    names = {"__name__": "page"}
    exec(code.replace("127.0.0.1:50051", smol_stack.address), names)
    names["client"].close()
    assert "Paris" in capsys.readouterr().out
    assert names["choice"].tool_calls[0].arguments["town"] in ("Paris", "Rome")
