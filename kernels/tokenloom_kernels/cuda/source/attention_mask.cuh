// Which keys a line attends to: causality, the window and its run-length mask, as bits.
#include "common.cuh"

// Bits `first` up to `end`, either of which may lie outside the word.
DEVICE u64 bit_range(int first, int end) {
  first = max(first, 0), end = min(end, 64);
  return first < end ? ~0ull >> (64 - (end - first)) << first : 0;
}

// Remembers its place among the runs, so a whole context costs one walk over them.
struct Sight {
  int own_slot;
  // The current run, the end of the runs in `lists`, and the slot where the current run starts.
  int run, end_run, run_slot;
  int run_is_hidden;

  // Bit i is for slot first + i. `first` must rise by at least STEP_KEYS from call to call.
  DEVICE u64 visible(int first, int window, const int* lists) {
    u64 bits = bit_range(max(own_slot - window + 1, 0) - first, own_slot + 1 - first);
    while (run < end_run) {
      int run_end = run_slot + lists[run];
      if (run_is_hidden) bits &= ~bit_range(run_slot - first, run_end - first);
      if (run_end > first + STEP_KEYS) break;
      ++run, run_slot = run_end, run_is_hidden ^= 1;
    }
    return bits;
  }
};
