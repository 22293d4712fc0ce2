import functools

import pytest

from tests.support.families import write_family


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    return functools.cache(lambda family: write_family(tmp_path_factory.mktemp(family), family))
