"""`tokenloom models`: ListModels as a table."""

from typing import Any

from tokenloom.v1.inference_pb2 import Capability, Model
from tokenloom_cli.remote import connect, with_remote_flags
from tokenloom_cli.tables import AsJson, print_json, print_table


@with_remote_flags
def models(as_json: AsJson = False, **remote: Any) -> None:
    """List the served models, with their context, abilities, adapters and fingerprints."""
    with connect(remote, timeout=30) as client:
        served = client.list_models()
    if as_json:
        print_json(served)
    else:
        header = ["model", "context", "capabilities", "adapters", "fingerprints"]
        print_table(header, map(_row, served), justify="left")


def _row(model: Model) -> list[object]:
    names = {number: name.removeprefix("CAPABILITY_").lower() for name, number in Capability.items()}
    # A newer server may have some that we can't name.
    capabilities = [names.get(each, str(each)) for each in model.capabilities]
    lists = capabilities, model.adapters, model.fingerprints
    return [model.name, model.context_length, *(", ".join(items) or "-" for items in lists)]
