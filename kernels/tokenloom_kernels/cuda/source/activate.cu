// SiLU, either GELU or a sigmoid, times `factors` if there are any. The grid is (rows, shares of a row).
// A row of `x` is runs of `run` vectors, which start `run_spacing` apart.
#include "common.cuh"

// erfc(z) is this polynomial to the power of -16, within 3e-7: Abramowitz and Stegun, 7.1.28.
DEVICE float gelu_of(float x) {
  float distance = -fmaxf(x < 0 ? x : -x, -6.0f), z = distance * 0.70710678f;
  float root = fmaf(fmaf(fmaf(4.30638e-5f, z, 2.765672e-4f), z, 1.520143e-4f), z, 0.0092705272f);
  root = fmaf(fmaf(fmaf(root, z, 0.0422820123f), z, 0.0705230784f), z, 1.0f);
  UNROLL for (int i = 0; i < 4; ++i) root *= root;
  return (x < 0 ? 0.0f : x) - __fdividef(0.5f * distance, root);
}

KERNEL activate(Vector* out, const Vector* x, i64 x_stride, int run_spacing, const Vector* factors,
                i64 factors_stride, int vectors, int run, int gelu, int sigmoid, int exact_gelu) {
  i64 row = blockIdx.x;
  int v = blockIdx.y * THREADS + threadIdx.x;
  if (v >= vectors) return;
  float gate[8], up[8];
  widen(gate, x[row * x_stride + v / run * run_spacing + v % run]);
  if (factors) widen(up, factors[row * factors_stride + v]);
  UNROLL for (int i = 0; i < 8; ++i) {
    // Three of them come from a sigmoid, since (1 + tanh(z)) / 2 = sigmoid(2z).
    constexpr float TWICE_ROOT_OF_2_OVER_PI = 1.5957691216057308f;
    float g = gate[i];
    float z = gelu ? TWICE_ROOT_OF_2_OVER_PI * fmaf(0.044715f * g * g, g, g) : g;
    float by_sigmoid = __fdividef(sigmoid ? 1.0f : g, 1.0f + fast_exp2(-LOG2_E * z));
    gate[i] = (exact_gelu ? gelu_of(g) : by_sigmoid) * (factors ? up[i] : 1.0f);
  }
  out[row * vectors + v] = narrow(gate);
}
