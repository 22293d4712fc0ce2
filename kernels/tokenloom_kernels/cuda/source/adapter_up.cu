// The second half of LoRA: y += low up. The grid is (rows, runs of vectors).
#include "common.cuh"

KERNEL adapter_up(Vector* y, i64 y_stride, const float* low, i64 low_stride, const int* row_slots,
                  const int* entries, i64 entries_stride, const Vector* memory, int input_vectors,
                  int vectors) {
  i64 row = blockIdx.x;
  const int* entry = entries + row_slots[row] * entries_stride;
  int rank = entry[1], v = blockIdx.y * THREADS + threadIdx.x;
  if (rank == 0 || v >= vectors) return;
  const Vector* up = memory + entry[0] / 8 + rank * input_vectors;
  float sums[8], weights[8];
  widen(sums, y[row * y_stride + v]);
  for (int r = 0; r < rank; ++r) {
    float factor = low[row * low_stride + r];
    widen(weights, up[r * vectors + v]);
    UNROLL for (int i = 0; i < 8; ++i) sums[i] = fmaf(factor, weights[i], sums[i]);
  }
  y[row * y_stride + v] = narrow(sums);
}
