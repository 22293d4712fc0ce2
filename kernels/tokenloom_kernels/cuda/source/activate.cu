// SiLU, tanh GELU or a sigmoid, times `factors` if there are any. The grid is (rows, shares of a row).
// A row of `x` is runs of `run` vectors, which start `run_spacing` apart.
#include "common.cuh"

KERNEL activate(Vector* out, const Vector* x, i64 x_stride, int run_spacing, const Vector* factors,
                i64 factors_stride, int vectors, int run, int gelu, int sigmoid) {
  i64 row = blockIdx.x;
  int v = blockIdx.y * THREADS + threadIdx.x;
  if (v >= vectors) return;
  float gate[8], up[8];
  widen(gate, x[row * x_stride + v / run * run_spacing + v % run]);
  if (factors) widen(up, factors[row * factors_stride + v]);
  UNROLL for (int i = 0; i < 8; ++i) {
    // All three come from a sigmoid, since (1 + tanh(z)) / 2 = sigmoid(2z).
    constexpr float TWICE_ROOT_OF_2_OVER_PI = 1.5957691216057308f;
    float g = gate[i];
    float z = gelu ? TWICE_ROOT_OF_2_OVER_PI * fmaf(0.044715f * g * g, g, g) : g;
    gate[i] = __fdividef(sigmoid ? 1.0f : g, 1.0f + fast_exp2(-LOG2_E * z)) * (factors ? up[i] : 1.0f);
  }
  out[row * vectors + v] = narrow(gate);
}
