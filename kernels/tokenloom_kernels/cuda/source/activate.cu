// SiLU or tanh GELU, times the row's second half when gated. The grid is (rows, runs of vectors).
#include "common.cuh"

KERNEL activate(Vector* out, const Vector* x, i64 x_stride, int vectors, int gelu, int gated) {
  i64 row = blockIdx.x;
  int v = blockIdx.y * THREADS + threadIdx.x;
  if (v >= vectors) return;
  float gate[8], up[8];
  widen(gate, x[row * x_stride + v]);
  if (gated) widen(up, x[row * x_stride + vectors + v]);
  UNROLL for (int i = 0; i < 8; ++i) {
    // Both are x times a sigmoid, since (1 + tanh(z)) / 2 = sigmoid(2z).
    constexpr float TWICE_ROOT_OF_2_OVER_PI = 1.5957691216057308f;
    float g = gate[i];
    float z = gelu ? TWICE_ROOT_OF_2_OVER_PI * fmaf(0.044715f * g * g, g, g) : g;
    gate[i] = __fdividef(g, 1.0f + fast_exp2(-LOG2_E * z)) * (gated ? up[i] : 1.0f);
  }
  out[row * vectors + v] = narrow(gate);
}
