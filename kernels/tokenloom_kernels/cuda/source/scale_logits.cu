// A multiplier on the logits, and a soft cap unless `cap` is 0. The grid is (rows, shares of a row).
#include "common.cuh"

KERNEL scale_logits(float* logits, i64 logits_stride, int width, float scale, float cap) {
  int column = blockIdx.y * THREADS + threadIdx.x;
  if (column >= width) return;
  float& logit = logits[blockIdx.x * logits_stride + column];
  float x = logit * scale;
  // tanh(z) = 1 - 2 / (exp(2z) + 1), which keeps a NaN and takes an overflow.
  logit = cap == 0 ? x : cap * (1.0f - 2.0f / (fast_exp2(2.0f * LOG2_E * x / cap) + 1.0f));
}
