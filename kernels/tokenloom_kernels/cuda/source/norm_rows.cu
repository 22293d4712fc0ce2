// Residual addition and RMS or layer norm. A block takes a row.
#include "reduce.cuh"

KERNEL norm_rows(Vector* out, Vector* residual, i64 residual_stride, const Vector* add, i64 add_stride,
                 const Floats* scale, const Floats* bias, int vectors, float epsilon, int centered,
                 float add_scale) {
  Exchange& exchange = static_shared<Exchange>();
  i64 row = blockIdx.x;
  residual += row * residual_stride;
  // The weights have pushed the scales out of the cache, so the first are asked for well before their use.
  Floats scales[2] = {};
  if (threadIdx.x < vectors) scales[0] = scale[2 * threadIdx.x], scales[1] = scale[2 * threadIdx.x + 1];
  float x[8], sum = 0, squares = 0;
  NO_UNROLL for (int v = threadIdx.x; v < vectors; v += THREADS) {
    widen(x, residual[v]);
    if (add) {
      float added[8];
      widen(added, add[row * add_stride + v]);
      UNROLL for (int i = 0; i < 8; ++i) x[i] += added[i] * add_scale;
      Vector rounded = narrow(x);
      residual[v] = rounded;
      widen(x, rounded);
    }
    UNROLL for (int i = 0; i < 8; ++i) sum += x[i], squares = fmaf(x[i], x[i], squares);
  }

  float mean = 0;
  if (centered) {
    // A second pass, since the mean square less the squared mean cancels badly.
    mean = block_reduce(sum, Sum(), exchange) / (8 * vectors);
    squares = 0;
    NO_UNROLL for (int v = threadIdx.x; v < vectors; v += THREADS) {
      widen(x, residual[v]);
      UNROLL for (int i = 0; i < 8; ++i) squares = fmaf(x[i] - mean, x[i] - mean, squares);
    }
  }
  float factor = rsqrtf(block_reduce(squares, Sum(), exchange) / (8 * vectors) + epsilon);

  NO_UNROLL for (int v = threadIdx.x; v < vectors; v += THREADS) {
    widen(x, residual[v]);
    UNROLL for (int half = 0; half < 2; ++half) {
      if (v >= THREADS) scales[half] = scale[2 * v + half];
      Floats biases = {};
      if (bias) biases = bias[2 * v + half];
      UNROLL for (int i = 0; i < 4; ++i)
        x[4 * half + i] = fmaf((x[4 * half + i] - mean) * factor, scales[half].at[i], biases.at[i]);
    }
    out[row * vectors + v] = narrow(x);
  }
}
