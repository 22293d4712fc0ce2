"""The kernel set's weights and products. Each product goes to the method that was chosen for its shape."""

from abc import ABC
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..experts import Groups
from ..interface import Activation, Kernels, Normed, Weight, WeightFormat
from . import bricks, few_rows, products
from .launcher import Launcher
from .library_products import FP8_CAPABILITY
from .product_methods import Method, ProductShape, methods_for
from .products import Matmul
from .tuner import Tuner

# Every block of a fused product computes the whole norm, so by default more rows get a kernel for it.
_USUAL_FUSED_ROWS = 4


class CudaProducts(Kernels, ABC):
    _launch: Launcher
    tuner: Tuner
    # The quantized ones that have been packed.
    formats: set[WeightFormat]
    # Whether FP8 weights may be multiplied by activations that are rounded to FP8.
    fast_products: bool

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        outputs, inputs = matrix.shape
        if inputs % 8:
            raise ValueError(
                f"CUDA needs widths that are multiples of 8, not {inputs}: use --kernels reference"
            )
        data, bias = self._upload(matrix), None if bias is None else self._upload(bias)
        return Weight(data, bias, WeightFormat(self.dtype), outputs, inputs)

    def pack_blocks(self, blocks: Tensor, format: WeightFormat, bias: Tensor | None = None) -> Weight:
        in_fp8 = self.wants_fp8_products(format)
        if in_fp8 and (capability := self._launch.gpu.capability) < FP8_CAPABILITY:
            needed, found = (f"{major}.{minor}" for major, minor in (FP8_CAPABILITY, capability))
            raise ValueError(
                f"FP8 products need compute capability {needed} or later, and this GPU has {found}: "
                "leave out --fast-products, and it multiplies FP8 weights in 16 bits"
            )
        self.formats.add(format)
        weight = bricks.to_bands(blocks, format, None if bias is None else self._upload(bias), self.device)
        # torch takes only multiples of 16 outputs.
        scales = bricks.output_scales(blocks, format) if in_fp8 and len(blocks) % 16 == 0 else None
        if scales is None:
            return weight
        self.variant = f"{type(self).variant} fp8-products"
        return replace(weight, output_scales=scales.to(self.device))

    def wants_fp8_products(self, format: WeightFormat) -> bool:
        # Off Hopper, torch multiplies with CUTLASS, which gives only bfloat16 unless there is a bias.
        typed = self.dtype == torch.bfloat16 or self._launch.gpu.capability[0] == 9
        return self.fast_products and not self.reproducible and bricks.is_fp8(format) and typed

    def embed(self, table: Weight, ids: Tensor, scale: float = 1.0) -> Tensor:
        out, program = self._launch.empty(len(ids), table.inputs), products.embedding(table.format)
        self._launch(program, (len(ids),), out, *bricks.arrays_of(table), ids, table.inputs // 8, scale)
        return out

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        return self._multiply(Matmul(x, weight, self.dtype))

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        return self._multiply(Matmul(x, weight, torch.float32))

    def grouped_linear(self, x: Tensor, stack: Weight, groups: Groups) -> Tensor:
        return self._multiply(Matmul(x, stack, self.dtype, groups))

    def fused_linear(
        self, x: Tensor | Normed, weight: Weight, activation: Activation | None = None, gated: bool = False
    ) -> Tensor:
        product = Matmul(x.residual if isinstance(x, Normed) else x, weight, self.dtype)
        if activation or isinstance(x, Normed):
            _require_inputs(product)
            key, names = self.fusions(product, gated)
            if (self.tuner.chosen(key) or names[0]) == "fused":
                return self.in_one_kernel(x, weight, activation, gated)
        return super().fused_linear(x, weight, activation, gated)

    def methods(self, shape: ProductShape) -> dict[str, Method]:
        return methods_for(shape, self._launch.gpu.processors, self.reproducible)

    def run_method(self, name: str, product: Matmul) -> Tensor:
        return self.methods(ProductShape.of(product))[name].run(self._launch, product)

    def fusions(self, product: Matmul, gated: bool) -> tuple[str, list[str]]:
        """The tuner's key, and the names of its choices, with the default first."""
        shape = ProductShape.of(product)
        key = f"{'gated' if gated else 'fused'} linear {shape}"
        if self.reproducible or not shape.has_few_rows or (gated and product.outputs % 16):
            return key, ["apart"]
        return key, ["fused", "apart"] if shape.rows <= _USUAL_FUSED_ROWS else ["apart", "fused"]

    def in_one_kernel(
        self, x: Tensor | Normed, weight: Weight, activation: Activation | None, gated: bool
    ) -> Tensor:
        """But for a weight's further parts, and then an activation that needs them."""
        normed, rows = (x, x.residual) if isinstance(x, Normed) else (None, x)
        fusion, product = few_rows.Fusion(normed, self._arrivals), Matmul(rows, weight, self.dtype)
        if weight.rest is None:
            return few_rows.multiply(
                self._launch, product, replace(fusion, activation=activation, gated=gated)
            )
        if normed:
            rows = self._launch.empty(*rows.shape)
            fusion = replace(fusion, norm_out=rows)
        out, (first, *others) = self._parts(product)
        few_rows.multiply(self._launch, first, fusion)
        for part in others:
            self._multiply(replace(part, x=rows))
        return self.activate(out, activation, gated) if activation else out

    def _multiply(self, product: Matmul) -> Tensor:
        _require_inputs(product)
        if product.weight.rest:
            out, parts = self._parts(product)
            for part in parts:
                self._multiply(part)
            return out
        shape = ProductShape.of(product)
        methods = self.methods(shape)
        return methods[self.tuner.chosen(f"linear {shape}") or next(iter(methods))].run(self._launch, product)

    def _parts(self, product: Matmul) -> tuple[Tensor, list[Matmul]]:
        """The whole result, and a product for each part's columns of it."""
        parts = [replace(product, weight=replace(part, rest=None)) for part in product.weight.parts]
        widths = [part.outputs for part in parts]
        out = self._launch.empty(product.rows, sum(widths), dtype=product.dtype)
        return out, [
            replace(part, out=own) for part, own in zip(parts, torch.split(out, widths, 1), strict=True)
        ]

    @cached_property
    def _arrivals(self) -> Tensor:
        return torch.zeros(1, dtype=torch.int32, device=self.device)

    def _upload(self, tensor: Tensor) -> Tensor:
        # Always a copy, which is aligned, as a view of a checkpoint's file may not be.
        return tensor.to(self.device, self.dtype, copy=True).contiguous()


def _require_inputs(product: Matmul) -> None:
    if product.x.shape[1] != product.weight.inputs:
        raise ValueError(
            f"linear: x has {product.x.shape[1]} columns, and the weight {product.weight.inputs} inputs"
        )
