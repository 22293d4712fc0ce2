"""The fields that all three ways to generate share, as a GenerateRequest."""

import json
from typing import Annotated, Any, ClassVar

from pydantic import Field

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import bad_field
from tokenloom_frontend.openai.backend import InferenceBackend
from tokenloom_frontend.openai.bodies import BodyPart, Json, Many, QueuedBody, Uint32, required, unsupported
from tokenloom_frontend.openai.errors import Renaming

_SAME_NAMES = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
SAMPLING_RENAMINGS: list[Renaming] = [
    (r"^stopping\.strings", "stop"),
    (r"^stopping\.token_ids", "stop_token_ids"),
    (r"^(sampling|stopping)\.", ""),
    (r"^adapter.*", "model"),
]


class SchemaFormat(BodyPart):
    # A schema is always enforced, so `strict` makes no difference.
    json_schema: Json | None = Field(None, alias="schema")


class TextFormat(SchemaFormat):
    """`text.format` of Responses, which has its schema at the top."""

    type: str
    # Only to be repeated in the response, whose schema requires the name.
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(BodyPart):
    type: str
    json_schema: SchemaFormat | None = None


class StructuredOutputs(BodyPart):
    """vLLM's way to ask for more than JSON."""

    json_schema: Json | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Many[str] | None = None
    grammar: str | None = Field(None, description="GBNF, or Lark if it has no `::=`.")

    @classmethod
    def check_keys(cls, given: Json) -> None:
        if len(given) != 1 or not given.keys() <= {"json", "regex", "choice", "grammar"}:
            raise bad_field("structured_outputs", "must hold exactly one of json, regex, choice and grammar")

    def constraint(self) -> pb.Constraint:
        if self.choice is not None:
            return pb.Constraint(one_of={"values": self.choice})
        if self.grammar is not None:
            return (
                pb.Constraint(gbnf=self.grammar)
                if "::=" in self.grammar
                else pb.Constraint(lark=self.grammar)
            )
        schema = json_text(self.json_schema) if isinstance(self.json_schema, dict) else self.json_schema
        return pb.Constraint(json_schema=schema, regex=self.regex)


class SamplingBody(QueuedBody):
    """What is left out comes from the model's generation_config.json."""

    neutral: ClassVar[Json] = {
        "best_of": 1,
        "use_beam_search": False,
        "length_penalty": 1,
        "skip_special_tokens": True,
        "spaces_between_special_tokens": True,
        "include_reasoning": True,
    }
    advice: ClassVar[dict[str, str]] = {
        f"guided_{kind}": "use structured_outputs" for kind in ("json", "regex", "choice", "grammar")
    }

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] | None = Field(None, description="0 or -1 keeps all.")
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Json = Field(default={}, description="A number for each token id.")
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: str | Many[str] = Field(default=[])
    stop_token_ids: Many[Uint32] = Field(default=[])
    min_tokens: Uint32 = 0
    ignore_eos: bool = False
    structured_outputs: StructuredOutputs | None = None

    def generate_request(self, request_id: str, max_tokens: int | None) -> pb.GenerateRequest:
        """With no prompt yet."""
        sampling = {name: getattr(self, name) for name in _SAME_NAMES} | {
            "top_k": self.top_k and max(self.top_k, 0),
            "seed": self.seed and self.seed % 2**64,
            "logit_bias": dict(map(_bias, self.logit_bias.items())),
            "model_defaults": True,
        }
        stopping = pb.Stopping(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            strings=filter(None, [self.stop]) if isinstance(self.stop, str) else self.stop,
            token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
        )
        return pb.GenerateRequest(
            sampling=sampling,
            stopping=stopping,
            constraint=self.structured_outputs.constraint() if self.structured_outputs else None,
            priority=self.level,
            cache_salt=self.cache_salt,
            request_id=request_id,
        )


def constrain(request: pb.GenerateRequest, form: ResponseFormat | TextFormat | None, field: str) -> Renaming:
    """Holds the answer to the format. Returns what the request's constraint is called in the body."""
    if form is None or form.type == "text":
        return "^constraint.*", "structured_outputs"
    if request.HasField("constraint"):
        raise bad_field(field, "can't be combined with structured_outputs")
    if form.type == "json_object":
        schema: Json = {"type": "object"}
    elif form.type != "json_schema":
        raise unsupported(f"{field}.type", "it must be text, json_object or json_schema")
    elif isinstance(form, TextFormat):
        schema = required(form.json_schema, field := f"{field}.schema")
    else:
        wrapper = required(form.json_schema, f"{field}.json_schema")
        schema = required(wrapper.json_schema, field := f"{field}.json_schema.schema")
    request.constraint.json_schema = json_text(schema)
    return "^constraint.*", field


async def choose_weights(request: pb.GenerateRequest, name: str, backend: InferenceBackend) -> None:
    request.model, adapter = await backend.resolve(name)
    if adapter:
        request.adapter.name = adapter


def json_text(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def _bias(entry: tuple[str, Any]) -> tuple[int, float]:
    key, bias = entry
    if not (key.isascii() and key.isdigit() and len(key) < 10):
        raise bad_field("logit_bias", f"must have token ids as its keys, not {key[:20]!r}")
    if type(bias) not in (int, float) or abs(bias) > 1e38:
        raise bad_field("logit_bias", f"must have a finite number for id {key}")
    return int(key), bias
