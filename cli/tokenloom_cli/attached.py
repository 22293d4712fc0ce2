"""The `tokenloom` command as a child that can't outlive its parent. `make run` starts `up` this way."""

from tokenloom_cli.main import main
from tokenloom_common.children import attach_to_parent

if __name__ == "__main__":
    command, flags = attach_to_parent()
    main([command, *flags])
