// SiLU, either GELU or a sigmoid, times `factors` if there are any. The grid is (rows, shares of a row).
// A row of `x` is runs of `run` vectors, which start `run_spacing` apart.
#include "activation.cuh"

KERNEL activate(Vector* out, const Vector* x, i64 x_stride, int run_spacing, const Vector* factors,
                i64 factors_stride, int vectors, int run, int gelu, int sigmoid, int exact_gelu) {
  i64 row = blockIdx.x;
  int v = blockIdx.y * THREADS + threadIdx.x;
  if (v >= vectors) return;
  float gate[8], up[8];
  widen(gate, x[row * x_stride + v / run * run_spacing + v % run]);
  if (factors) widen(up, factors[row * factors_stride + v]);
  UNROLL for (int i = 0; i < 8; ++i)
    gate[i] = activated(gate[i], gelu, sigmoid, exact_gelu) * (factors ? up[i] : 1.0f);
  out[row * vectors + v] = narrow(gate);
}
