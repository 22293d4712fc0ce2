"""What all request bodies share: how they are checked, and how a fault is named."""

from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from tokenloom.v1 import common_pb2
from tokenloom_common.failures import RequestError, bad_field

Json = dict[str, Any]
Entry = TypeVar("Entry")
# Stops at its first bad entry: a million of them would each make an error.
Many = Annotated[list[Entry], Field(fail_fast=True)]
Uint32 = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[int, Field(ge=1, lt=2**32)]
# One prompt or several, each as text or as ids.
Prompts = str | Many[Uint32] | Many[str] | Many[Many[Uint32]]


class BodyPart(BaseModel):
    """An object inside a body. Clients send back what they were given with keys of their own, which pass."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _clean(cls, value: Any) -> Any:
        """Null is the same as leaving a field out, and 40.0 the same as 40."""
        if not isinstance(value, dict):
            return value
        given = {key: _whole(item) for key, item in value.items() if item is not None}
        cls.check_keys(given)
        return given

    @classmethod
    def check_keys(cls, given: Json) -> None:
        pass


class RequestBody(BodyPart):
    """A field that is neither declared nor listed here might change the result, so it is refused."""

    # Fields that never change the result.
    ignored: ClassVar[frozenset[str]] = frozenset(
        {
            *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
            *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction"),
        }
    )
    # Features that we lack, each with the value that doesn't ask for it.
    neutral: ClassVar[Json] = {}
    # What to do in place of a field that we lack.
    advice: ClassVar[dict[str, str]] = {}

    model: str = Field("", description="A model's or an adapter's name. Optional if one model is served.")

    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, dict):
            raise RequestError("BAD_FIELD", "the body must be a JSON object")
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise _refusal(error.errors(include_url=False, include_input=False), value) from None

    @classmethod
    def check_keys(cls, given: Json) -> None:
        known = cls.ignored.union(cls.model_fields)
        for key, value in given.items():
            if key not in known and cls.neutral.get(key) != value:
                raise unsupported(key[:100], cls.advice.get(key, ""))


class QueuedBody(RequestBody):
    """A body that makes work for an executor."""

    priority: int = Field(0, description="Below zero is high, and above zero is low.")
    cache_salt: str = ""

    @property
    def level(self) -> common_pb2.Priority:
        if self.priority:
            return common_pb2.PRIORITY_HIGH if self.priority < 0 else common_pb2.PRIORITY_LOW
        return common_pb2.PRIORITY_UNSPECIFIED


def unsupported(field: str, advice: str = "") -> RequestError:
    return RequestError("UNSUPPORTED", f"{field} isn't supported{advice and ': '}{advice}", field=field)


def required(value: Entry | None, field: str) -> Entry:
    """For a field that only some types of an object need."""
    if value is None:
        raise bad_field(field, "is required")
    return value


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _refusal(errors: list[ErrorDetails], body: Json) -> RequestError:
    """Each branch of a union gives an error. The one that got furthest is the one that was meant."""
    paths = [_path(error, body) for error in errors]
    within = [path for path in paths if path[:1] == paths[0][:1]]
    path = max(within, key=len)
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")
    found = [error for error, other in zip(errors, paths, strict=True) if other == path]
    if found[0]["type"] == "missing":
        return bad_field(field, "is required")
    wanted = dict.fromkeys(_wanted(error) for error in found)
    return bad_field(field, f"must be {' or '.join(wanted)}")


def _path(error: ErrorDetails, value: Any) -> list[str | int]:
    """The error's place in the body, without the names that pydantic gives to a union's branches."""
    path: list[str | int] = []
    for step in error["loc"]:
        if step in value if isinstance(value, dict) else isinstance(value, list) and isinstance(step, int):
            path.append(step)
            value = value[step]
    missing = error["loc"][-1:] if error["type"] == "missing" else ()
    return path if [*missing] == path[-1:] else [*path, *missing]


def _wanted(error: ErrorDetails) -> str:
    if error["type"] in ("model_type", "dict_type"):
        return "an object"
    return error["msg"].removeprefix("Input should be ")
