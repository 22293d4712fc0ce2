"""What an executor checks on a GPU covers the variants that its own model will launch."""

import pytest

from tests.support.cases import mostly_large
from tests.support.direct_model import PROMPT, DirectModel
from tests.support.families import FEATURES, write_family
from tests.support.host_cuda import host_kernels
from tests.support.tiny_encoders import write_encoder
from tests.support.vision_models import write_vision_model
from tokenloom_executor import start_check
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.cuda.bidirectional import program_for
from tokenloom_kernels.self_check import check_common


@pytest.fixture(scope="module")
def common():
    check_common(Comparison(kernels := host_kernels()), [])
    return set(kernels._gpu.launched)


@pytest.fixture
def checked(monkeypatch):
    """Gives the programs that the check of a model launches, without the part that is the same for all."""
    monkeypatch.setattr(start_check, "check_common", lambda *_: None)

    def launched(direct):
        start_check.check_model(direct.kernels, direct.model)
        return set(direct.kernels._gpu.launched)

    return launched


@pytest.mark.parametrize("family", mostly_large(FEATURES, "lfm2"))
def test_a_decoder_launches_nothing_that_was_not_checked(tmp_path, common, checked, family):
    direct = DirectModel(write_family(tmp_path, family), host_kernels())
    allowed = common | checked(direct)
    direct.logprobs(PROMPT[:20])
    assert set(direct.kernels._gpu.launched) <= allowed


def test_encoders_and_vision_towers_are_checked_at_their_own_head_sizes(tmp_path, checked):
    write_encoder(tmp_path / "encoder", "bert")
    write_vision_model(tmp_path / "vision", "idefics3")
    for size, folder in [(16, tmp_path / "encoder"), (24, tmp_path / "vision")]:
        assert program_for(size) in checked(DirectModel(folder, host_kernels()))
