// residual = (residual + update) * scale. The grid is (rows, shares of a row).
#include "common.cuh"

KERNEL add_rows(Vector* residual, i64 residual_stride, const Vector* update, i64 update_stride, int vectors,
                float scale) {
  i64 row = blockIdx.x;
  int v = blockIdx.y * THREADS + threadIdx.x;
  if (v >= vectors) return;
  float x[8], added[8];
  widen(x, residual[row * residual_stride + v]);
  widen(added, update[row * update_stride + v]);
  UNROLL for (int i = 0; i < 8; ++i) x[i] = (x[i] + added[i]) * scale;
  residual[row * residual_stride + v] = narrow(x);
}
