"""Builds a Response from a choice's deltas, with the typed events that tell of each step."""

import time
import uuid
from typing import Any

import orjson

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError
from tokenloom_frontend.openai.bodies import Json
from tokenloom_frontend.openai.errors import error_body
from tokenloom_frontend.openai.exchange import json_line
from tokenloom_frontend.openai.logprobs import chat_logprobs, check_logprob_count

# For each type of item: how its id starts, and what its text is called in events.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


class ResponseBuilder:
    """One item is open at a time. A whole answer is one delta, whose events nobody wants."""

    def __init__(self, header: Json, streamed: bool) -> None:
        self._output: list[Json] = []
        self.response: Json = header | {
            "object": "response",
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage", "completed_at", "previous_response_id")),
            **dict.fromkeys(("store", "background"), False),
            "truncation": "disabled",
        }
        self._streamed = streamed
        self._begun = False
        self._events: list[bytes] = []
        self._sequence_number = 0
        # The open item's type and text.
        self._kind = ""
        self._texts: list[str] = []
        # Those of the open message, and those whose text is still held back.
        self._logprobs: list[orjson.Fragment] = []
        self._unsent_logprobs: list[orjson.Fragment] = []
        self._logprob_count = 0

    def add(self, message: pb.GenerateResponse | pb.GenerateStreamResponse) -> bytes:
        """Returns the events."""
        if not self._begun:
            self._begun = True
            self.response["model"] = self.response["model"] or message.model
            self._emit("response.created", response=self.response)
            self._emit("response.in_progress", response=self.response)
        for choice in message.choices:
            self._add_delta(choice)
            if choice.finish_reason:
                self._finish(choice.finish_reason, message.usage)
        return self._take_events()

    def fail(self, error: RequestError) -> bytes:
        self._close("incomplete")
        described = error_body(error)["error"]
        # The schema has the fields at the top, and the official client raises only on the nested ones.
        self._emit("error", error=described, **{key: described[key] for key in ("code", "message", "param")})
        self.response |= {
            "status": "failed",
            "error": {"code": "server_error", "message": described["message"]},
        }
        self._emit("response.failed", response=self.response)
        return self._take_events()

    def _add_delta(self, choice: pb.Choice) -> None:
        if choice.logprobs and (choice.text or not (choice.reasoning or choice.tool_calls)):
            # Even a stream keeps them all, for its last events.
            self._logprob_count += len(choice.logprobs) * (len(choice.logprobs[0].top) + 1)
            check_logprob_count(self._logprob_count)
            self._unsent_logprobs += chat_logprobs(choice.logprobs)
        # The end of the open call came before any text that is in the same delta.
        for call in choice.tool_calls:
            if not call.name:
                self._write("function_call", call.arguments_json)
        self._write("reasoning", choice.reasoning)
        self._write("message", choice.text)
        for call in choice.tool_calls:
            if call.name:
                self._open("function_call", call_id=call.id, name=call.name, arguments="")
                self._write("function_call", call.arguments_json)

    def _finish(self, reason: pb.FinishReason, usage: pb.Usage) -> None:
        self.response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if reason == pb.FINISH_REASON_ERROR:
            return
        if reason in (pb.FINISH_REASON_STOP, pb.FINISH_REASON_TOOL_CALLS):
            self.response |= {"status": "completed", "completed_at": int(time.time())}
            if self._kind in ("", "reasoning"):
                self._open("message")
        else:
            self.response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        self._close(self.response["status"])
        self._emit(f"response.{self.response['status']}", response=self.response)

    def _open(self, kind: str, **call: str) -> None:
        self._close("completed")
        self._kind, self._texts = kind, []
        item: Json = {"id": f"{_ITEMS[kind][0]}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress"}
        own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        self._output.append(item | (call or own | {"content": []}))
        self._emit("response.output_item.added", output_index=len(self._output) - 1, item=self._output[-1])
        if not call:
            self._emit_about_item("response.content_part.added", part=self._part(""))

    def _write(self, kind: str, text: str) -> None:
        if not text:
            return
        if kind != self._kind:
            self._open(kind)
        self._texts.append(text)
        more = {"logprobs": self._unsent_logprobs} if kind == "message" else {}
        self._emit_about_item(f"response.{_ITEMS[kind][1]}.delta", delta=text, **more)
        if more:
            self._logprobs += self._unsent_logprobs
        self._unsent_logprobs = []

    def _close(self, status: str) -> None:
        if not self._kind:
            return
        item, text, done = self._output[-1], "".join(self._texts), f"response.{_ITEMS[self._kind][1]}.done"
        item["status"] = status
        if self._kind == "function_call":
            item["arguments"] = text
            self._emit_about_item(done, name=item["name"], arguments=text)
        else:
            item["content"] = [part := self._part(text)]
            self._emit_about_item(done, **{key: part[key] for key in ("text", "logprobs") if key in part})
            self._emit_about_item("response.content_part.done", part=part)
        self._emit("response.output_item.done", output_index=len(self._output) - 1, item=item)
        self._kind, self._logprobs = "", []

    def _part(self, text: str) -> Json:
        part = {"type": _ITEMS[self._kind][1], "text": text}
        return part | {"annotations": [], "logprobs": self._logprobs} if self._kind == "message" else part

    def _emit_about_item(self, name: str, /, **fields: Any) -> None:
        if self._kind != "function_call":
            fields["content_index"] = 0
        self._emit(name, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _emit(self, name: str, /, **fields: Any) -> None:
        if self._streamed:
            data = json_line({"type": name, "sequence_number": self._sequence_number, **fields})
            self._events.append(b"event: %b\ndata: %b\n\n" % (name.encode(), data))
            self._sequence_number += 1

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)
