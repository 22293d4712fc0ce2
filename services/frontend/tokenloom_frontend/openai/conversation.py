"""The parts of a chat that Chat Completions and Responses share: content, tools and reasoning."""

import base64
import re
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import bad_field
from tokenloom_frontend.openai.bodies import BodyPart, Json, Many, Uint32, required, unsupported
from tokenloom_frontend.openai.errors import Renaming
from tokenloom_frontend.openai.sampling import json_text

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolModeName = Literal["auto", "none", "required"]

# Few templates know of efforts, so the lower ones also bound the reasoning, in tokens.
_REASONING_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}
_TOOL_MODES = {"auto": pb.TOOL_MODE_AUTO, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
CHAT_RENAMINGS: list[Renaming] = [
    (r"^prompt(\.chat)?$", "messages"),
    (r"^prompt\.chat\.", ""),
    (r"^tool_(name|mode)$", "tool_choice"),
    (r"^template_args_json", "chat_template_kwargs"),
    (r"^continue_last_message", "continue_final_message"),
    (r"\.parts\b", ".content"),
    (r"\.(parameters|arguments)_json", r".\1"),
]


class ImageUrl(BodyPart):
    url: str


class ContentItem(BodyPart):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = Field(None, description="A data: URL.")

    def part(self, field: str) -> pb.ContentPart:
        if self.type in ("text", "input_text", "output_text"):
            return pb.ContentPart(text=required(self.text, f"{field}.text"))
        if self.type == "refusal":
            return pb.ContentPart(text=required(self.refusal, f"{field}.refusal"))
        if self.type not in ("image_url", "input_image"):
            raise unsupported(f"{field}.type", f"a part must be text or an image, not {self.type[:40]!r}")
        image = required(self.image_url, field := f"{field}.image_url")
        url = image if isinstance(image, str) else image.url
        if not (header := _DATA_URL.match(url)):
            raise bad_field(field, "must be a data: URL in base64, since nothing is ever fetched")
        try:
            return pb.ContentPart(image=base64.b64decode("".join(url[header.end() :].split()), validate=True))
        except ValueError:
            raise bad_field(field, "isn't valid base64") from None


Content = str | Many[ContentItem]


class FunctionSpec(BodyPart):
    name: str = ""
    description: str = ""
    parameters: Json = Field(default={})
    strict: bool = False


class ToolSpec(FunctionSpec):
    """Chat Completions has the function under `function`, and Responses at the top."""

    type: str = "function"
    function: FunctionSpec | None = None

    def unwrapped(self, field: str) -> FunctionSpec:
        if self.type != "function":
            advice = f"tools must be functions that the client runs, and {self.type[:40]!r} is not"
            raise unsupported(f"{field}.type", f"{advice}; there are no hosted tools")
        return self.function or self


class AllowedTools(BodyPart):
    mode: ToolModeName = "auto"
    tools: Many[ToolSpec] = Field(default=[])


class ToolChoiceSpec(ToolSpec, AllowedTools):
    """One function, or with the type `allowed_tools` several."""

    allowed_tools: AllowedTools | None = None


class ConversationFields(BodyPart):
    tools: Many[ToolSpec] = Field(default=[])
    tool_choice: ToolModeName | ToolChoiceSpec = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field(default={})
    thinking_token_budget: Uint32 | None = Field(None, description="The most tokens of reasoning.")

    def write_chat(self, chat: pb.Chat, effort: Effort | None = None) -> None:
        """All but its messages."""
        functions = [tool.unwrapped(f"tools[{index}]") for index, tool in enumerate(self.tools)]
        choice = self.tool_choice
        if isinstance(choice, ToolChoiceSpec) and choice.type == "allowed_tools":
            allowed = choice.allowed_tools or choice
            functions, choice = _only(functions, allowed.tools), allowed.mode
        for function in functions:
            schema = json_text(function.parameters)
            chat.tools.add(
                name=function.name,
                description=function.description,
                parameters_json=schema,
                strict=function.strict,
            )
        if not isinstance(choice, str):
            chat.tool_name = choice.unwrapped("tool_choice").name
        elif functions or choice == "required":
            chat.tool_mode = _TOOL_MODES[choice]
        # True is OpenAI's default, and asks for no more than the template can take back.
        if functions and not self.parallel_tool_calls:
            chat.parallel_tool_calls = False
        if variables := ({"reasoning_effort": effort} if effort else {}) | self.chat_template_kwargs:
            chat.template_args_json = json_text(variables)

    def write_request(self, request: pb.GenerateRequest, effort: Effort | None) -> None:
        chat = request.prompt.chat
        self.write_chat(chat, effort)
        budget = self.thinking_token_budget
        if budget is not None or (budget := _REASONING_BUDGETS.get(effort or "")) is not None:
            request.stopping.max_reasoning_tokens = budget
        # The format is for an answer, and a forced call comes in place of one.
        if chat.HasField("tool_name") or chat.tool_mode == pb.TOOL_MODE_REQUIRED:
            request.ClearField("constraint")


def chat_message(role: str, content: Content, field: str) -> pb.ChatMessage:
    """`field` names the content."""
    message = pb.ChatMessage(role="system" if role == "developer" else role)
    if isinstance(content, str):
        message.content = content
    else:
        message.parts.extend(item.part(f"{field}[{index}]") for index, item in enumerate(content))
    return message


def _only(functions: list[FunctionSpec], allowed: Sequence[ToolSpec]) -> list[FunctionSpec]:
    names = {tool.unwrapped("tool_choice").name for tool in allowed}
    if unknown := names - {function.name for function in functions}:
        raise bad_field("tool_choice", f"allows {min(unknown)[:128]!r}, which isn't among the tools")
    return [function for function in functions if function.name in names]
