"""What kinds of call a model takes, and the refusal of the others."""

from collections.abc import Collection

from tokenloom.v1 import inference_pb2 as pb
from tokenloom_common.failures import RequestError

OF_DECODERS = pb.CAPABILITY_GENERATE, pb.CAPABILITY_EMBED, pb.CAPABILITY_SESSIONS
_VERBS = {
    pb.CAPABILITY_GENERATE: "generate or score",
    pb.CAPABILITY_EMBED: "embed",
    pb.CAPABILITY_RERANK: "rerank",
    pb.CAPABILITY_SESSIONS: "open sessions",
}


def require_capability(needed: pb.Capability, held: Collection[pb.Capability], model: str) -> None:
    if needed not in held:
        *others, last = (verb for each in held if each in _VERBS for verb in _VERBS[each].split(" or "))
        abilities = f"{', '.join(others)} and {last}" if others else f"only {last}"
        raise RequestError(
            "UNSUPPORTED", f"{model} can't {_VERBS[needed]}: it can {abilities}", field="model"
        )
