// gpt-oss's activation. The grid is (rows, runs of vectors).
#include "common.cuh"

KERNEL clamped_swiglu(Vector* out, const Vector* x, i64 x_stride, int vectors, float alpha, float limit) {
  i64 row = blockIdx.x;
  int v = blockIdx.y * THREADS + threadIdx.x;
  if (v >= vectors) return;
  float gate[8], up[8];
  widen(gate, x[row * x_stride + v]);
  widen(up, x[row * x_stride + vectors + v]);
  UNROLL for (int i = 0; i < 8; ++i) {
    // Comparisons keep a NaN, which fminf would drop.
    float g = gate[i] > limit ? limit : gate[i], u = up[i] > limit ? limit : up[i] < -limit ? -limit : up[i];
    gate[i] = __fdividef(g, 1.0f + fast_exp2(-LOG2_E * alpha * g)) * (u + 1.0f);
  }
  out[row * vectors + v] = narrow(gate);
}
