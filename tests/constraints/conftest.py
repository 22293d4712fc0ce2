import pytest

from tests.support import text_models as tm
from tokenloom_executor.constraints.grammars import grammars_for


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return tm.load(tm.write_byte_level(tmp_path_factory.mktemp("constraints")))


@pytest.fixture(scope="module")
def grammars(text):
    return grammars_for(tm.hello_of(text))


@pytest.fixture(scope="module")
def constrain(text, grammars):
    def compile_constraint(ending_ids=(2,), **constraint):
        return tm.compile_task(grammars, tm.prepare(text, constraint=constraint), ending_ids)

    return compile_constraint
