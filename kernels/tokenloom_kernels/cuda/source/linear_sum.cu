// Adds up the parts of a split product, in order, and then the bias. The grid is (rows, shares of a row).
#include "common.cuh"

// One of `out` and `float_out` is null. `sums` is [parts, rows, outputs].
KERNEL linear_sum(Half* out, i64 out_stride, float* float_out, i64 float_out_stride, const float* sums,
                  const Half* bias, int outputs, int parts) {
  i64 row = blockIdx.x;
  int column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= outputs) return;
  float value = 0;
  for (i64 part = 0; part < parts; ++part) value += sums[(part * gridDim.x + row) * outputs + column];
  if (bias) value += widen(bias[column]);
  if (out) out[row * out_stride + column] = narrow(value);
  else float_out[row * float_out_stride + column] = value;
}
