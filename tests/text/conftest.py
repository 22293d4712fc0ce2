import pytest

from tests.support.text_models import load, write_byte_level, write_sentencepiece_style


@pytest.fixture(scope="session")
def tiny_text(tmp_path_factory):
    return load(write_byte_level(tmp_path_factory.mktemp("bytes")))


@pytest.fixture(scope="session")
def spaced_text(tmp_path_factory):
    return load(write_sentencepiece_style(tmp_path_factory.mktemp("spaced")))


@pytest.fixture
def with_template(tmp_path):
    return lambda template, **settings: load(write_byte_level(tmp_path, template), **settings)
