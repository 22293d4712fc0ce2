from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/commit.txt"))
assert RELEASES


@pytest.fixture(scope="package", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder that `record.py` wrote."""
    return request.param
