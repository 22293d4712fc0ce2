"""What an executor does on a GPU before it serves: it checks the kernels at the model's shapes, and tunes."""

from dataclasses import replace

from tokenloom_executor.layers.bidirectional import BidirectionalAttention
from tokenloom_executor.layers.moe import Moe
from tokenloom_executor.layers.recurrent import CausalConvolution, GatedDeltaNet
from tokenloom_executor.models.model import Model
from tokenloom_kernels.comparison import Comparison
from tokenloom_kernels.cuda import CudaKernels
from tokenloom_kernels.cuda.prefill_tuning import tune_prefill
from tokenloom_kernels.cuda.product_trials import tune_products
from tokenloom_kernels.self_check import check_attention, check_common
from tokenloom_kernels.self_check_bidirectional import check_bidirectional
from tokenloom_kernels.self_check_experts import compare_routing
from tokenloom_kernels.self_check_recurrence import check_convolve, check_delta_rule


def check_model(kernels: CudaKernels, model: Model) -> None:
    """Runs every variant that is compiled for the model. Raises KernelMismatch."""
    check, layers = Comparison(kernels), model.scope.layers
    check_common(check, list(kernels.formats))
    for heads in {replace(layer.heads, window=None) for layer in model.attention_layers}:
        check_attention(check, heads)
    for heads in {each.heads for each in layers if isinstance(each, BidirectionalAttention)}:
        check_bidirectional(check, heads)
    for rule, held in {(each.router.rule, each.router.held) for each in layers if isinstance(each, Moe)}:
        compare_routing(check, rule, 9, held)
    for taps in {each.taps for each in layers if isinstance(each, CausalConvolution)}:
        check_convolve(check, 200, taps)
    for shape in {each.heads for each in layers if isinstance(each, GatedDeltaNet)}:
        check_delta_rule(check, shape)


def tune_model(kernels: CudaKernels, model: Model) -> None:
    tune_products(kernels, [use for layer in model.scope.layers for use in layer.products()])
    if model.context_length >= kernels.prefill_tile:
        for heads in {layer.heads for layer in model.attention_layers}:
            tune_prefill(kernels, heads)
