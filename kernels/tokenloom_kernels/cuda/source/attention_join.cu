// Joins what cuDNN computed for the same rows from separate runs of keys. The grid is (rows, shares).
#include "attention_task.cuh"

// `outputs` is [parts, rows, heads, vectors], each normalized within its own part, and `log_totals` is
// [parts, heads, rows], in natural logarithms.
KERNEL attention_join(Vector* out, const Vector* outputs, const float* log_totals, const float* sinks,
                      int parts, int heads, int vectors) {
  int row = blockIdx.x, rows = gridDim.x;
  int column = blockIdx.y * THREADS + threadIdx.x, head = column / vectors;
  if (head >= heads) return;
  auto peak_of = [&](int part) { return log_totals[(part * heads + head) * rows + row] * LOG2_E; };
  Softmax softmax = {-INFINITE, 0.0f};
  for (int part = 0; part < parts; ++part) softmax.peak = fmaxf(softmax.peak, peak_of(part));
  float sums[8] = {}, values[8];
  for (int part = 0; part < parts; ++part) {
    float weight = fast_exp2(peak_of(part) - softmax.peak);
    softmax.total += weight;
    widen(values, outputs[((i64)part * rows + row) * heads * vectors + column]);
    UNROLL for (int i = 0; i < 8; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
  }
  float factor = normalizer(softmax, sinks, head);
  UNROLL for (int i = 0; i < 8; ++i) sums[i] *= factor;
  out[(i64)row * heads * vectors + column] = narrow(sums);
}
