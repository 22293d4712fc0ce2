// Cuts a ragged batch into tasks, on the device, so that a recorded launch fits any contents. One block.
#include "attention_task.cuh"
#include "reduce.cuh"

struct Shared {
  Exchange exchange;
  int count;
};

// Takes the passes of `fewest_lines` to `most_lines` lines. It splits long contexts in proportion to their
// share of the work, into at most `split_budget` tasks in all. Rows marked as `elsewhere` need no result.
KERNEL attention_plan(Task* tasks, int* task_count, const int* pass_starts, const int* slots,
                      const int* page_starts, const u8* elsewhere, int rows, int group, int window,
                      int fewest_lines, int most_lines, int tile_lines, int step_keys, int split_budget) {
  Shared& shared = static_shared<Shared>();
  // A long prompt has far fewer passes than rows, and each look costs a trip to memory.
  int real_rows = pass_starts[rows];
  auto exists = [&](int pass) { return pass < rows && pass_starts[pass] < real_rows; };
  auto tiles_of = [&](int pass) {
    int lines = (pass_starts[pass + 1] - pass_starts[pass]) * group;
    return lines >= fewest_lines && lines <= most_lines ? divide_up(lines, tile_lines) : 0;
  };
  auto first_step = [&](int row) { return max(slots[row] - window + 1, 0) / step_keys; };
  auto end_step = [&](int row) { return slots[row] / step_keys + 1; };
  auto steps_of = [&](int pass) {
    int last_row = pass_starts[pass + 1] - 1;
    return end_step(last_row) - first_step(last_row);
  };

  if (threadIdx.x == 0) shared.count = 0;
  u64 work = 0;
  for (int pass = threadIdx.x; exists(pass); pass += THREADS)
    if (int tiles = tiles_of(pass)) work += (u64)tiles * steps_of(pass);
  work = block_reduce(work, Sum(), shared.exchange);

  // Split tasks go first, so that their numbers index a small buffer of partial results.
  for (int split = 1; split >= 0; --split) {
    for (int pass = threadIdx.x; exists(pass); pass += THREADS) {
      int tiles = tiles_of(pass);
      if (!tiles) continue;
      int steps = steps_of(pass);
      int parts = max(1, min((int)((u64)steps * split_budget / work), steps));
      if ((parts > 1) != split) continue;
      Task* task = tasks + atomicAdd(&shared.count, tiles * parts);
      int first_row = pass_starts[pass], pass_end = pass_starts[pass + 1] * group;
      // Later rows have more keys, so they start first.
      for (int tile = tiles - 1; tile >= 0; --tile) {
        int first_line = first_row * group + tile * tile_lines;
        int end_line = min(first_line + tile_lines, pass_end), last_row = (end_line - 1) / group;
        int first = first_step(first_line / group), count = end_step(last_row) - first;
        if (elsewhere && elsewhere[first_line / group] && elsewhere[last_row]) count = 0;
        for (int part = 0; part < parts; ++part)
          *task++ = {first_line, end_line, first + count * part / parts, first + count * (part + 1) / parts,
                     slots[last_row] + 1, page_starts[first_row], part, parts};
      }
    }
    __syncthreads();
  }

  // Padding rows go with the shortest passes, as tasks with no keys, whose result is zero.
  int padding_start = real_rows * group, end = rows * group;
  int padding_tiles = fewest_lines == 1 ? divide_up(end - padding_start, tile_lines) : 0;
  for (int tile = threadIdx.x; tile < padding_tiles; tile += THREADS) {
    int first_line = padding_start + tile * tile_lines;
    tasks[shared.count + tile] = {first_line, min(first_line + tile_lines, end), 0, 0, 0, 0, 0, 1};
  }
  if (threadIdx.x == 0) *task_count = shared.count + padding_tiles;
}
