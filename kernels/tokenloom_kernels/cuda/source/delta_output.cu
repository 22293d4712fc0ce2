// The RMS norm of each head's output, times the SiLU of its gate. A warp takes one head of one row.
// The grid is (rows, runs of value heads).
#include "recurrence.cuh"

KERNEL delta_output(Half* out, const float* x, const Half* z, i64 z_stride, const float* scale,
                    const int* pass_starts, int values, int value_size, float epsilon) {
  i64 row = blockIdx.x;
  int head = blockIdx.y * (THREADS / WARP) + warp();
  if (head >= values) return;
  bool padding = row >= pass_starts[gridDim.x];
  i64 start = (row * values + head) * value_size;
  float squares = 0;
  for (int i = lane(); i < value_size; i += WARP) squares = fmaf(x[start + i], x[start + i], squares);
  float factor = rsqrtf(warp_reduce(squares, Sum()) / value_size + epsilon);
  for (int i = lane(); i < value_size; i += WARP) {
    float gate = widen(z[row * z_stride + head * value_size + i]);
    out[start + i] = narrow(padding ? 0.0f : x[start + i] * factor * scale[i] * gate * sigmoid(gate));
  }
}
