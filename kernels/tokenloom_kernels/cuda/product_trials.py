"""Runs a product's methods on made-up data: to check each at start, and to let the tuner choose."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..blocks import SCHEMES, codes_of, heads_of, make_blocks
from ..comparison import Comparison, KernelMismatch
from ..experts import Groups
from ..interface import Activation, Kernels, Norm, Normed, ProductUse, Weight, WeightFormat
from ..synthetic import random_blocks
from .bricks import BandedWeight
from .library_products import rounded_rows
from .linear import CudaProducts
from .product_methods import ProductShape, most_rows_for
from .products import Matmul
from .tuner import Variant

log = logging.getLogger(__name__)

# A trial's matrix repeats after this many outputs, so the reference has little to compute. No tile has a
# whole number of periods, so one that reads another's weights is still wrong.
_PERIOD = 16 * 19
# More logits than this take too much memory, and get the default.
_MOST_LOGIT_ROWS = 256

# The activation and gating of a fused product. None for a weight that is never in one.
_Fusion = tuple[Activation | None, bool] | None


class Trial:
    """A made-up weight, whose every method can be run for any number of rows."""

    def __init__(self, kernels: CudaProducts, shape: ProductShape) -> None:
        self._kernels, self._shape, self._check = kernels, shape, Comparison(kernels)
        check, format, inputs = self._check, shape.format, shape.inputs
        sets, bias = (kernels, check.reference), check.random(_PERIOD).cpu() if shape.biased else None
        if format in SCHEMES:
            blocks = random_blocks(_PERIOD, inputs, format, check.generator)
            if shape.fp8:
                heads = heads_of(blocks, format)
                blocks = make_blocks(heads[:, :1].expand_as(heads), codes_of(blocks, format), format)
            ours, self._period = (each.pack_blocks(blocks, format, bias) for each in sets)
        else:
            matrix = check.random(_PERIOD, inputs).cpu() / inputs**0.5
            ours, self._period = (each.pack(matrix, bias) for each in sets)
        self._weight = _repeated(ours, shape.outputs * (shape.matrices or 1), shape.fp8)
        # On the device, since a CPU would take seconds to draw the inputs.
        self._generator = torch.Generator(kernels.device).manual_seed(0)

    def methods(self, rows: int) -> tuple[str, list[Variant]]:
        """The tuner's key and variants."""
        kernels, x = self._kernels, self._random(rows)
        groups, matrices = self._route(rows) if self._shape.matrices else (None, None)
        product = Matmul(x, self._weight, torch.float32 if self._shape.float_result else x.dtype, groups)
        shape = ProductShape.of(product)

        def check(name: str, got: Tensor) -> None:
            seen = rounded_rows(x) if name == "fp8" else x
            if groups and groups.sources is not None:
                seen = seen[groups.sources]
            self._check.expect(f"linear ({shape}, {name})", got, self._expected(seen, matrices))

        return f"linear {shape}", [
            Variant(name, partial(kernels.run_method, name, product), partial(check, name), method.same_bits)
            for name, method in kernels.methods(shape).items()
        ]

    def fusions(self, rows: int, activation: Activation | None, gated: bool) -> tuple[str, list[Variant]]:
        """The same for a product after a norm. It adds zeros, so that every run sees the same residual."""
        kernels, residual = self._kernels, self._random(rows)
        norm = Norm(torch.ones(self._shape.inputs, device=kernels.device), None, 1e-6, False)
        arguments = Normed(residual, norm, torch.zeros_like(residual)), self._weight, activation, gated
        product = Matmul(residual, self._weight, kernels.dtype)
        key, names = kernels.fusions(product, gated)
        runs = {
            "fused": partial(kernels.in_one_kernel, *arguments),
            "apart": partial(Kernels.fused_linear, kernels, *arguments),
        }
        rounds = kernels.tuner.chosen(f"linear {ProductShape.of(product)}") == "fp8"

        def check(name: str, got: Tensor) -> None:
            # The set's own norm, which has been checked, since FP8 would magnify a last bit's difference.
            x = kernels.norm(residual, norm)
            y = self._expected(rounded_rows(x) if rounds and name == "apart" else x, None)
            self._check.expect_activated(f"{key} ({name})", got, y, activation, gated)

        return key, [Variant(name, runs[name], partial(check, name), name == "apart") for name in names]

    def _random(self, rows: int) -> Tensor:
        x = torch.randn(rows, self._shape.inputs, generator=self._generator, device=self._kernels.device)
        return x.to(self._kernels.dtype)

    def _route(self, rows: int) -> tuple[Groups, Tensor]:
        """Gives each row a random matrix. Also returns each sorted row's."""
        count = self._shape.matrices
        chosen, sources = torch.randint(count, (rows,), generator=self._check.generator).sort()
        matrices, sizes = chosen.unique(return_counts=True)
        empty = min(count, rows) - len(matrices)
        starts, matrices = [0, *sizes.cumsum(0).tolist(), *[rows] * empty], [*matrices.tolist(), *[0] * empty]
        ints = partial(torch.tensor, dtype=torch.int32, device=self._kernels.device)
        return Groups(ints(starts), ints(matrices), count, ints(sources.tolist())), chosen.to(
            self._kernels.device
        )

    def _expected(self, x: Tensor, matrices: Tensor | None) -> Tensor:
        period = self._check.reference.linear(x.float(), self._period)
        outputs = torch.arange(self._shape.outputs, device=x.device)
        if matrices is None:
            return period[:, outputs % _PERIOD]
        return period.gather(1, (matrices[:, None] * self._shape.outputs + outputs) % _PERIOD)


def tune_products(kernels: CudaProducts, uses: Iterable[ProductUse], most_rows: int | None = None) -> None:
    """Has the tuner choose a method for each distinct shape, at each power of two of rows."""
    for shape, fusion in dict.fromkeys(_shapes(kernels, uses)):
        limit = most_rows or (_MOST_LOGIT_ROWS if shape.float_result else most_rows_for(shape.matrices))
        try:
            _tune(kernels, shape, fusion, limit)
        except torch.OutOfMemoryError:
            log.warning("there is too little memory to finish tuning linear %s", shape)
    # So that what loads next finds the trials' memory free.
    torch.cuda.empty_cache()


def _tune(kernels: CudaProducts, shape: ProductShape, fusion: _Fusion, most_rows: int) -> None:
    trial = Trial(kernels, shape)
    for rows in (1 << power for power in range(most_rows.bit_length())):
        kernels.tuner.tune(*trial.methods(rows))
        if fusion and replace(shape, rows=rows).has_few_rows:
            kernels.tuner.tune(*trial.fusions(rows, *fusion))


def check_methods(kernels: CudaProducts, format: WeightFormat | None) -> None:
    """Compares every method that a weight of this format might get, whichever the tuner would choose."""
    format = format or WeightFormat(kernels.dtype)
    fp8 = kernels.wants_fp8_products(format)
    # On a GPU, deep enough to wrap every pipeline, and for eight rows to need the larger `linear_few.cu`.
    inputs = 3840 if kernels.device.type == "cuda" else 256
    shape, checked = ProductShape(format, 144, inputs, 1, 0, False, True, fp8), set()
    trial = Trial(kernels, shape)
    for rows in (1, 7, 19, 35, 67):
        for variant in trial.methods(rows)[1]:
            if variant.name not in checked or variant.name == "few":
                checked.add(variant.name)
                try:
                    variant.check(variant.run())
                except RuntimeError as error:
                    raise KernelMismatch(f"linear ({format.name}, {variant.name}) failed: {error}") from error


def _shapes(kernels: Kernels, uses: Iterable[ProductUse]) -> Iterator[tuple[ProductShape, _Fusion]]:
    """Each part's shape."""
    for use in uses:
        for part in use.weight.parts:
            shape = ProductShape.of(
                Matmul(part.data[:1], part, torch.float32 if use.logits else kernels.dtype)
            )
            shape = replace(shape, outputs=part.outputs // (use.matrices or 1), matrices=use.matrices)
            fusion = (None, False) if use.weight.rest else (use.activation, use.gated)
            yield shape, fusion if use.fused and part is use.weight else None


def _repeated(period: Weight, outputs: int, fp8: bool) -> Weight:
    def rows(tensor: Tensor, count: int) -> Tensor:
        return tensor[torch.arange(count, device=tensor.device) % len(tensor)]

    period = replace(
        period, outputs=outputs, bias=None if period.bias is None else rows(period.bias, outputs)
    )
    if not isinstance(period, BandedWeight):
        return replace(period, data=rows(period.data, outputs))
    bands, scales = -(-outputs // 8), period.output_scales
    scales = rows(scales, outputs) if fp8 and scales is not None else None
    return replace(
        period, data=rows(period.data, bands), heads=rows(period.heads, bands), output_scales=scales
    )
