// Joins the parts of split contexts. The grid is (KV heads, split tasks).
//
// An item is eight columns of a line. The blocks of a tile's parts share its items, and the more parts there
// are, the more lanes take one item together. So a thread reads about as much for 500 parts as for 50.
#define RESIDENT_BLOCKS 2
#include "attention_task.cuh"
#include "reduce.cuh"

// For several loads in flight.
#define UNROLL_BY_4 _Pragma("unroll 4")

// Over each run of `lanes` lanes, a power of two.
template <class Op> DEVICE float reduce_runs(float value, int lanes, Op op) {
  for (int distance = lanes / 2; distance; distance /= 2)
    value = op(value, shuffle(value, lane() ^ distance));
  return value;
}

KERNEL attention_merge(Vector* out, const Floats* partial_outputs, const Softmax* partial_softmaxes,
                       const float* sinks, const Task* tasks, const int* task_count, int group,
                       int tile_lines, int vectors) {
  int key_head = blockIdx.x, key_heads = gridDim.x, number = blockIdx.y;
  if (number >= *task_count) return;
  const Task task = tasks[number];
  if (task.parts == 1) return;

  int lanes = 1;
  while (lanes < WARP && 8 * lanes <= task.parts) lanes *= 2;
  int items = (task.end_line - task.first_line) * vectors, first_part = lane() % lanes;
  int warp_items = WARP / lanes, stride = task.parts * (THREADS / WARP) * warp_items;
  for (int first = (warp() * task.parts + task.part) * warp_items; first < items; first += stride) {
    // Spare lanes repeat the last item, since a shuffle needs them all.
    int own = first + lane() / lanes, item = min(own, items - 1), line = item / vectors, v = item % vectors;
    auto partial = [&](int part) {
      return ((number - task.part + part) * key_heads + key_head) * tile_lines + line;
    };
    float peak = -INFINITE, total = 0, sums[8] = {};
    UNROLL_BY_4 for (int part = first_part; part < task.parts; part += lanes)
      peak = fmaxf(peak, partial_softmaxes[partial(part)].peak);
    peak = reduce_runs(peak, lanes, Max());
    UNROLL_BY_4 for (int part = first_part; part < task.parts; part += lanes) {
      Softmax softmax = partial_softmaxes[partial(part)];
      float weight = fast_exp2(softmax.peak - baseline(peak));
      total = fmaf(weight, softmax.total, total);
      UNROLL for (int half = 0; half < 2; ++half) {
        Floats outputs = partial_outputs[((i64)partial(part) * vectors + v) * 2 + half];
        UNROLL for (int j = 0; j < 4; ++j)
          sums[4 * half + j] = fmaf(weight, outputs.at[j], sums[4 * half + j]);
      }
    }
    total = reduce_runs(total, lanes, Sum());
    float factor = normalizer({peak, total}, sinks, key_head * group + (task.first_line + line) % group);
    UNROLL for (int j = 0; j < 8; ++j) sums[j] = reduce_runs(sums[j], lanes, Sum()) * factor;
    i64 head = head_offset(task.first_line + line, group, key_head, key_heads * group * vectors, vectors);
    if (own < items && first_part == 0) out[head + v] = narrow(sums);
  }
}
