from functools import cache

import pytest

from tests.support.vision_models import write_vision_model


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    return cache(lambda family: write_vision_model(tmp_path_factory.mktemp(family), family))
