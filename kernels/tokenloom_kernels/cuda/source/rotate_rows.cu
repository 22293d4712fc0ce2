// Rotary embedding in place, for layers with no cache. A block takes a row.
#include "common.cuh"

KERNEL rotate_rows(Half* x, i64 x_stride, const float* rotary, const int* positions, int pairs, int heads,
                   int size) {
  i64 row = blockIdx.x;
  const float* angles = rotary + (positions ? positions[row] : row) * 2 * pairs;
  for (int i = threadIdx.x; i < heads * pairs; i += THREADS) {
    Half* pair = x + row * x_stride + i / pairs * size + i % pairs;
    float first = widen(pair[0]), second = widen(pair[pairs]);
    float cosine = angles[i % pairs], sine = angles[i % pairs + pairs];
    pair[0] = narrow(first * cosine - second * sine);
    pair[pairs] = narrow(second * cosine + first * sine);
  }
}
