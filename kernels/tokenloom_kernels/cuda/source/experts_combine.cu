// Adds up a row's experts, best first, and then its shared expert. The grid is (rows, runs of vectors).
#include "common.cuh"

KERNEL experts_combine(Vector* out, const Vector* y, i64 y_stride, const Vector* shared, i64 shared_stride,
                       const float* gate, i64 gate_stride, const int* places, const float* weights,
                       const int* computed, int top_k, int vectors) {
  i64 row = blockIdx.x;
  int v = blockIdx.y * THREADS + threadIdx.x;
  if (v >= vectors) return;
  float total[8] = {};
  auto add = [&](Vector vector, float weight) {
    float values[8];
    widen(values, vector);
    UNROLL for (int i = 0; i < 8; ++i) total[i] = fmaf(values[i], weight, total[i]);
  };
  for (i64 pair = row * top_k; pair < (row + 1) * top_k; ++pair)
    if (places[pair] < *computed) add(y[places[pair] * y_stride + v], weights[pair]);
  float passed = gate ? __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * gate[row * gate_stride])) : 1.0f;
  if (shared) add(shared[row * shared_stride + v], passed);
  out[row * vectors + v] = narrow(total);
}
