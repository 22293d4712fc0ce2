"""How an embedding model says that its hidden states become one vector."""

from tokenloom.internal.model_files import ModelFiles
from tokenloom_executor.checkpoints.config import Config

_POOLING_FILE, _MODULES_FILE = "1_Pooling/config.json", "modules.json"


def pools_by_mean(files: ModelFiles, config: Config) -> bool:
    """sentence-transformers saves either the mode's name or a flag for each mode."""
    if saved := files.read_json(_POOLING_FILE):
        _check_modules(files)
        flags = [key for key, on in saved.items() if key.startswith("pooling_mode_") and on]
        mode = "+".join(flag.removeprefix("pooling_mode_").removesuffix("_tokens") for flag in flags)
        config = Config(str(files.require(_POOLING_FILE)), {"pooling_mode": mode or None, **saved})
    return config.choice("pooling_mode", ("mean", "last", "lasttoken"), "last") == "mean"


def _check_modules(files: ModelFiles) -> None:
    """Without a projection that follows the pooling, the vectors would be another model's."""
    for module in files.read_json_as(list, _MODULES_FILE) or []:
        kind = str(module.get("type") if isinstance(module, dict) else module).rpartition(".")[2]
        listed = Config(str(files.require(_MODULES_FILE)), {"the module": kind})
        listed.choice("the module", ("Transformer", "Pooling", "Normalize"))
