// Joins the parts of split contexts. The grid is (KV heads, split tasks), and a first part's block does it.
#include "attention_task.cuh"

KERNEL attention_merge(Vector* out, const Floats* partial_outputs, const Softmax* partial_softmaxes,
                       const float* sinks, const Task* tasks, const int* task_count, int group,
                       int tile_lines, int vectors) {
  int key_head = blockIdx.x, key_heads = gridDim.x, number = blockIdx.y;
  if (number >= *task_count) return;
  const Task task = tasks[number];
  if (task.parts == 1 || task.part != 0) return;

  for (int i = threadIdx.x; i < (task.end_line - task.first_line) * vectors; i += THREADS) {
    int line = i / vectors, v = i % vectors;
    auto partial = [&](int part) { return ((number + part) * key_heads + key_head) * tile_lines + line; };
    float peak = -INFINITE, total = 0, sums[8] = {};
    for (int part = 0; part < task.parts; ++part) peak = fmaxf(peak, partial_softmaxes[partial(part)].peak);
    for (int part = 0; part < task.parts; ++part) {
      Softmax softmax = partial_softmaxes[partial(part)];
      float weight = fast_exp2(softmax.peak - baseline(peak));
      total = fmaf(weight, softmax.total, total);
      UNROLL for (int half = 0; half < 2; ++half) {
        Floats outputs = partial_outputs[((i64)partial(part) * vectors + v) * 2 + half];
        UNROLL for (int j = 0; j < 4; ++j)
          sums[4 * half + j] = fmaf(weight, outputs.at[j], sums[4 * half + j]);
      }
    }
    float factor = normalizer({peak, total}, sinks, key_head * group + (task.first_line + line) % group);
    UNROLL for (int j = 0; j < 8; ++j) sums[j] *= factor;
    i64 head = head_offset(task.first_line + line, group, key_head, key_heads * group * vectors, vectors);
    out[head + v] = narrow(sums);
  }
}
