"""How an embedding model says that its hidden states become one vector."""

from tokenloom_common.model_files import ModelFiles
from tokenloom_executor.weights.config import choose, reading

_POOLING_FILE, _MODULES_FILE = "1_Pooling/config.json", "modules.json"
_IS_MEAN = {"mean": True, "last": False, "lasttoken": False}


def pools_by_mean(files: ModelFiles, configured: str | None) -> bool:
    """sentence-transformers saves either the mode's name or a flag for each mode."""
    if not (saved := files.read_json(_POOLING_FILE)):
        return choose(_IS_MEAN, "pooling_mode", configured or "last")
    # If we left out a projection that follows the pooling, the vectors would be another model's.
    for module in files.read_json_as(list, _MODULES_FILE) or []:
        kind = str(module.get("type") if isinstance(module, dict) else module).rpartition(".")[2]
        with reading(files.require(_MODULES_FILE)):
            choose(dict.fromkeys(["Transformer", "Pooling", "Normalize"]), "the module", kind)
    flags = [key for key, on in saved.items() if key.startswith("pooling_mode_") and on]
    mode = "+".join(flag.removeprefix("pooling_mode_").removesuffix("_tokens") for flag in flags)
    with reading(files.require(_POOLING_FILE)):
        return choose(_IS_MEAN, "pooling_mode", saved.get("pooling_mode", mode) or "last")
