// What the three attention kernels share.
//
// A line is one query head of one row, numbered row * group + head within the group, so that the heads
// which share a KV head lie together and read it once. A step is a run of keys at a fixed offset.
#include "common.cuh"

// Some lines of one pass against some steps of its keys, for each KV head.
struct alignas(16) Task {
  int first_line, end_line;
  int first_step, end_step;
  // Slots from here on may hold anything.
  int end_slot;
  int page_start;
  // Tasks that split the same lines' keys are consecutive, and come before all tasks that aren't split.
  int part, parts;
};

// A line's softmax so far: the highest score in base 2, and the sum of 2^(score - peak).
struct alignas(8) Softmax {
  float peak, total;
};

// What to subtract from scores. With nothing seen yet, the peak itself would make NaN.
DEVICE float baseline(float peak) { return peak == -INFINITE ? 0.0f : peak; }

// What turns a line's weighted sum into its result. A head's sink takes weight and gives no value.
DEVICE float normalizer(Softmax softmax, const float* sinks, int head) {
  if (softmax.total == 0) return 0.0f;
  float sunk = sinks ? fast_exp2(fmaf(sinks[head], LOG2_E, -softmax.peak)) : 0.0f;
  return __fdividef(1.0f, softmax.total + sunk);
}

// Where a line's head starts in a matrix of rows.
DEVICE i64 head_offset(int line, int group, int key_head, i64 row_stride, int head_width) {
  return line / group * row_stride + (key_head * group + line % group) * head_width;
}
