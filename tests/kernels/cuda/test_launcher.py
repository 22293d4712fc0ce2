import pytest
import torch

from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.cuda.kernels import ADD
from tokenloom_kernels.cuda.launcher import Launcher
from tokenloom_kernels.interface import Activation, Heads, Norm
from tokenloom_kernels.synthetic import make_batch, scattered_passes


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, 8:24], lambda x: x[:, 3:19], lambda x: x[:, ::2], lambda x: x.T[:3, :16]],
    ids=["strided", "misaligned", "every other column", "transposed"],
)
def test_any_view_of_an_input_gives_what_its_copy_gives(check, view):
    x = view(check.random(16, 32))
    got, wanted = (check.kernels.activate(each, Activation.SILU, True) for each in (x, x.contiguous()))
    assert torch.equal(got, wanted)


def test_an_output_that_would_need_a_copy_is_refused(check):
    norm = Norm(check.random(16, dtype=torch.float32), None, 1e-5, False)
    with pytest.raises(ValueError, match="norm_rows: residual must be dense and aligned"):
        check.kernels.norm(check.random(2, 32)[:, 3:19], norm)


def test_python_numbers_are_cast_to_the_parameters_type(check):
    table, ids = check.kernels.pack(check.random(4, 8)), torch.tensor([2], dtype=torch.int32)
    for scale in (2, 2.0):
        assert torch.equal(check.kernels.embed(table, ids.to(table.data.device), scale), 2 * table.data[2:3])


def test_arguments_that_dont_fit_the_signature_are_refused_by_name(gpu, check):
    launch, x = Launcher(gpu, torch.bfloat16), check.random(1, 8)
    for error, message, arguments in [
        (TypeError, "add_rows takes 4 arguments, not 3", (x, x, 1)),
        (TypeError, "update must be a torch.bfloat16 tensor", (x, x.half(), 1, 1.0)),
        (TypeError, "update must be a torch.bfloat16 tensor", (x, x.to("meta"), 1, 1.0)),
        (TypeError, "update must be a torch.bfloat16 tensor", (x, 5, 1, 1.0)),
        (TypeError, "vectors must be a Python int", (x, x, 1.0, 1.0)),
        (OverflowError, "out of bounds", (x, x, 2**31, 1.0)),
        (ValueError, "width of update must be a multiple of 8, not 5", (x, x[:, :5], 1, 1.0)),
    ]:
        with pytest.raises(error, match=message):
            launch(ADD, (1,), *arguments)


def test_float32_is_refused():
    with pytest.raises(ValueError, match="bfloat16 or float16"):
        CudaKernels(torch.float32, False)


@pytest.mark.gpu
def test_kernels_run_on_the_callers_stream():
    check, heads = Comparison(CudaKernels(torch.bfloat16, False)), Heads(4, 2, 64, 0.125)
    passes, pages = scattered_passes([(100, 1), (0, 40)])
    batch = make_batch(passes, check.kernels.device)
    (cache,), (reference_cache,) = check.caches(pages, heads)
    source = check.random(41, 256)
    wanted = check.reference.attend(source.float(), reference_cache, batch, heads)
    queries = torch.zeros_like(source)
    check.kernels.attend(queries, cache, batch, heads)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(100):
            queries.zero_()
            torch.cuda._sleep(2_000_000)
            queries.copy_(source)
            check.expect("attend", check.kernels.attend(queries, cache, batch, heads), wanted)
