"""Gives one operation of a kernel set and of the reference the same inputs, and compares the results."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from .interface import FP8, Activation, Adapters, Batch, Heads, Kernels, Norm, WeightFormat
from .layout import SAMPLE_RESULT
from .reference import ReferenceKernels
from .synthetic import Draw, make_settings, random_blocks


class KernelMismatch(Exception):
    """A kernel's result isn't the reference's."""


class Comparison:
    """Each method gives seeded inputs to one operation of the set and of the float32 reference."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.reference = ReferenceKernels(str(kernels.device))
        self.generator = torch.Generator().manual_seed(0)
        # Two units in the last place of the narrowest type: one rounding inside a kernel, and one after it.
        self.tolerance = max(2 * torch.finfo(kernels.narrow_dtype).eps, 1e-4)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self.generator)
        return values.to(self.kernels.device, dtype or self.kernels.dtype)

    def expect(
        self,
        kernel: str,
        got: Tensor,
        expected: Tensor,
        exactly: bool = False,
        inherited: Tensor | None = None,
    ) -> None:
        """Allows a share of each value, plus that of a usual one or, if larger, an `inherited` error."""
        if got.shape != expected.shape:
            raise KernelMismatch(f"the {self.kernels.name} kernel {kernel} gave the wrong shape")
        got, expected = got.float(), expected.float()
        usual = self._usual_error(expected)
        floor = usual if inherited is None else inherited.maximum(usual)
        allowed = 0 if exactly else self.tolerance * expected.abs() + floor
        wrong = ~((got - expected).abs() <= allowed)
        if wrong.any():
            raise KernelMismatch(
                f"the {self.kernels.name} kernel {kernel} differs from the reference in {int(wrong.sum())} "
                f"of {wrong.numel()} values: {got[wrong][0]:.6g} should be {expected[wrong][0]:.6g}"
            )

    def expect_activated(
        self, kernel: str, got: Tensor, product: Tensor, activation: Activation | None, gated: bool
    ) -> None:
        """A value inherits what the product's usual error, in each of its factors, would change it by."""
        if activation is None:
            self.expect(kernel, got, product)
            return
        activate = partial(self.reference.activate, activation=activation, gated=gated)
        expected, error = activate(product), self._usual_error(product)
        inherited = torch.zeros_like(expected)
        for factor in range(1 + gated):
            moved = product.clone()
            moved.chunk(1 + gated, 1)[factor].add_(error)
            inherited += (activate(moved) - expected).abs()
        self.expect(kernel, got, expected, inherited=inherited)

    def products(self, rows: Sequence[int], outputs: int, inputs: int, format: WeightFormat | None) -> None:
        sets = (self.kernels, self.reference)
        for bias in (None, self.random(outputs).cpu()):
            if format is None:
                matrix = self.random(outputs, inputs).cpu() / inputs**0.5
                ours, theirs = (each.pack(matrix, bias) for each in sets)
            else:
                blocks = random_blocks(outputs, inputs, format, self.generator)
                ours, theirs = (each.pack_blocks(blocks, format, bias) for each in sets)
            for count in rows:
                x = self.random(count, inputs + 8)[:, 8:]
                name = "logits" if bias is None else "linear"
                got = getattr(self.kernels, name)(x, ours)
                self.expect(f"{name} ({ours.format.name})", got, self.reference.linear(x.float(), theirs))
        ids = self._ints([outputs - 1, 0, outputs // 2])
        expected = self.reference.embed(theirs, ids, 3.0)
        self.expect(f"embed ({ours.format.name})", self.kernels.embed(ours, ids, 3.0), expected)

    def adapters(self, inputs: int, outputs: int, ranks: tuple[int, int] = (3, 20)) -> None:
        second = -(-ranks[0] * (inputs + outputs) // 16) * 16
        memory = self.random(second + ranks[1] * (inputs + outputs), dtype=self.kernels.narrow_dtype) / 8
        table = self._ints([0, 0, 0, 0, 0, 0, 0, ranks[0], 0, 0, second, ranks[1]]).view(3, 2, 2)
        adapters = Adapters(self._ints([2, 0, 1, 1, 2]), table, memory)
        x, y = self.random(5, inputs), self.random(5, outputs + 16)
        expected = y.to(torch.float32, copy=True)
        self.kernels.add_adapters(y[:, 8:-8], x, adapters, 1)
        self.reference.add_adapters(expected[:, 8:-8], x.float(), adapters, 1)
        self.expect("add_adapters", y, expected)

    def norm(self, width: int) -> None:
        for centered, added in product((False, True), repeat=2):
            scale, bias = self.random(2, width, dtype=torch.float32)
            norm = Norm(1 + scale / 4, bias if centered else None, 0.1, centered, 0.5 if centered else 1)
            residual, add = self.random(3, width) + 1, self.random(3, width) if added else None
            total = residual.clone() if add is None else residual + add * norm.add_scale
            got = self.kernels.norm(residual, norm, add)
            self.expect("norm", residual, total, exactly=True)
            self.expect("norm", got, self.reference.norm(total.float(), norm))

    def activate(self, width: int) -> None:
        for activation, gated in product(Activation, (False, True)):
            x = self.random(3, 2 * width) * 2
            expected = self.reference.activate(x.float(), activation, gated)
            self.expect("activate", self.kernels.activate(x, activation, gated), expected)
            if gated:
                gates, x = (self.random(3, 5, 32) * 2)[..., 16:], self.random(3, 80)
                expected = self.reference.gate(x.float(), gates.float(), activation)
                self.expect("gate", self.kernels.gate(x, gates, activation), expected)

    def add(self, width: int) -> None:
        residual, update = self.random(2, 3, width + 8)[..., 8:]
        expected = residual.to(torch.float32, copy=True)
        self.kernels.add(residual, update, 0.7)
        self.reference.add(expected, update.float(), 0.7)
        self.expect("add", residual, expected)

    def scale_logits(self, width: int) -> None:
        for cap in (None, 3.0):
            logits = self.random(3, width, dtype=torch.float32) ** 5
            expected = logits.clone()
            self.kernels.scale_logits(logits, 0.7, cap)
            self.reference.scale_logits(expected, 0.7, cap)
            self.expect("scale_logits", logits, expected)

    def copies(self, heads: Heads) -> None:
        targets, sources = self._ints([4, 0]), self._ints([1, 3])
        for width in (72, 3):
            target, source = self.random(2, 5, width)
            expected = target.clone()
            self.kernels.copy_rows(target, targets, source, sources)
            self.reference.copy_rows(expected, targets, source, sources)
            self.expect("copy_rows", target, expected, exactly=True)
        cache, expected = self.caches(5, heads, layers=2)
        self.kernels.copy_pages(cache, targets, sources)
        self.reference.copy_pages(expected, targets, sources)
        self._expect_cache("copy_pages", cache, expected, exactly=True)

    def caches(self, pages: int, heads: Heads, layers: int = 1) -> tuple[Tensor, Tensor]:
        """The set's cache and the reference's, with the same random contents."""
        ours, theirs = (each.new_cache(layers, pages, heads) for each in (self.kernels, self.reference))
        for our, their in zip(self.kernels.by_slot(ours), self.reference.by_slot(theirs), strict=True):
            their.copy_(our.copy_(self.random(*our.shape)))
        return ours, theirs

    def rotate_and_store(self, batch: Batch, pages: int, heads: Heads, width: int, head_norms: bool) -> None:
        angles = self.random(int(batch.positions.max()) + 1, width // 2, dtype=torch.float32)
        rotary = torch.cat([angles.cos(), angles.sin()], 1) if width else None
        scales = 1 + self.random(3, heads.size, dtype=torch.float32) / 4
        norms = [Norm(scale, None, 0.1 + n / 3, False) for n, scale in enumerate(scales) if head_norms]
        qkv = self.random(len(batch.slots), heads.columns)
        expected = qkv.to(torch.float32, copy=True)
        ours, theirs = self.caches(pages, heads)
        self.kernels.rotate_and_store(qkv, rotary, ours[0], batch, heads, norms)
        self.reference.rotate_and_store(expected, rotary, theirs[0], batch, heads, norms)
        queries = (slice(int(batch.pass_starts[-1])), slice(heads.query_columns))
        self.expect("rotate_and_store", qkv[queries], expected[queries])
        if ours.dtype == FP8:
            # Its rounding is far coarser than the tolerance, so that much of each error is taken away.
            for our, their in zip(self.kernels.by_slot(ours), self.reference.by_slot(theirs), strict=True):
                rounding = their.abs().clamp(min=torch.finfo(FP8).tiny) * torch.finfo(FP8).eps / 2
                their += (our.float() - their).clamp(-rounding, rounding)
        self._expect_cache("rotate_and_store", ours, theirs)

    def attend(self, batch: Batch, pages: int, heads: Heads, sinks: bool = False) -> None:
        ours, theirs = self.caches(pages, heads)
        scores = self.random(heads.queries, dtype=torch.float32) + 3 if sinks else None
        width, real = heads.query_columns, int(batch.pass_starts[-1])
        queries = self.random(len(batch.slots), width + 16)[:, :width]
        got = self.kernels.attend(queries, ours[0], batch, heads, scores)
        expected = self.reference.attend(queries.float(), theirs[0], batch, heads, scores)
        self.expect("attend", got[:real], expected[:real])
        self.expect("attend", got[real:] * 0, expected[real:], exactly=True)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        settings, lists = make_settings(draws, logits.shape[1], self.kernels.device)
        ours, theirs = self._ints([0]).repeat(2, len(draws), SAMPLE_RESULT.itemsize // 4)
        self.reference.sample(logits, settings, lists, theirs)
        self.kernels.sample(logits.clone(), settings, lists, ours)
        got, expected = (results.cpu().numpy().view(SAMPLE_RESULT)[:, 0] for results in (ours, theirs))
        for row, draw in enumerate(draws):
            asked = int(draw.numbers.get("logprob_count", 0)) if expected["token"][row] >= 0 else 0
            listed = int(min(max(asked - 1, 0), draw.numbers.get("token_count", logits.shape[1])))
            counts = {"token": 1, "logprob": asked, "top_ids": listed, "top_logprobs": listed}
            for field, count in counts.items():
                our, their = (torch.tensor(each[field][row]).view(-1)[:count] for each in (got, expected))
                if not torch.allclose(our.double(), their.double(), rtol=0, atol=1e-4):
                    raise KernelMismatch(
                        f"the {self.kernels.name} kernel sample differs from the reference in row {row}'s "
                        f"{field}: {our.tolist()} should be {their.tolist()}"
                    )

    def _expect_cache(self, kernel: str, ours: Tensor, theirs: Tensor, exactly: bool = False) -> None:
        for our, their in zip(self.kernels.by_slot(ours), self.reference.by_slot(theirs), strict=True):
            self.expect(kernel, our, their, exactly)

    def _usual_error(self, values: Tensor) -> Tensor:
        return self.tolerance * values.square().mean().sqrt()

    def _ints(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.kernels.device)
