// The first half of LoRA: low = x down^T, each row with its own adapter.
// The grid is (rows, shares of the rank).
#include "reduce.cuh"

KERNEL adapter_down(float* low, i64 low_stride, const Vector* x, i64 x_stride, const int* row_slots,
                    const int* entries, i64 entries_stride, const Vector* memory, int vectors) {
  Exchange& exchange = static_shared<Exchange>();
  i64 row = blockIdx.x;
  const int* entry = entries + row_slots[row] * entries_stride;
  const Vector* down = memory + entry[0] / 8;
  for (int r = blockIdx.y; r < entry[1]; r += gridDim.y) {
    float sum = 0, inputs[8], weights[8];
    for (int v = threadIdx.x; v < vectors; v += THREADS) {
      widen(inputs, x[row * x_stride + v]);
      widen(weights, down[r * vectors + v]);
      UNROLL for (int i = 0; i < 8; ++i) sum = fmaf(inputs[i], weights[i], sum);
    }
    sum = block_reduce(sum, Sum(), exchange);
    if (threadIdx.x == 0) low[row * low_stride + r] = sum;
  }
}
