// Sorts the pairs of a row and an expert by expert, and lists the experts that are used. One block.
//
// The order within an expert's rows is left to the atomics, since a row's product doesn't depend on it.
#include "common.cuh"

// The last one that is used is for pairs that have no matrix here.
struct Counters {
  int of[MAX_EXPERTS + 1];
};

// The sum over this lane and those below it.
DEVICE int running_sum(int x) {
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
    int below = shuffle(x, max(lane() - distance, 0));
    if (lane() >= distance) x += below;
  }
  return x;
}

KERNEL experts_sort(int* starts, int* matrices, int* sources, int* places, const int* chosen,
                    const int* pass_starts, int first_held, int count, int groups, int top_k, int rows) {
  Counters& counters = static_shared<Counters>();
  int pairs = rows * top_k, real_pairs = pass_starts[rows] * top_k;
  auto counter_of = [&](int pair) {
    int matrix = chosen[pair] - first_held;
    return &counters.of[matrix >= 0 && matrix < count && pair < real_pairs ? matrix : count];
  };
  for (int matrix = threadIdx.x; matrix <= count; matrix += THREADS) counters.of[matrix] = 0;
  __syncthreads();
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS) atomicAdd(counter_of(pair), 1);
  __syncthreads();

  // Each count becomes the place where its rows start.
  if (warp() == 0) {
    int used = 0, placed = 0;
    NO_UNROLL for (int first = 0; first < count; first += WARP) {
      int matrix = first + lane(), size = matrix < count ? counters.of[matrix] : 0;
      int end = placed + running_sum(size), group = used + running_sum(size > 0);
      if (matrix < count) counters.of[matrix] = end - size;
      if (size) starts[group - 1] = end - size, matrices[group - 1] = matrix;
      placed = shuffle(end, WARP - 1), used = shuffle(group, WARP - 1);
    }
    for (int group = used + lane(); group < groups; group += WARP) starts[group] = placed, matrices[group] = 0;
    if (lane() == 0) starts[groups] = counters.of[count] = placed;
  }
  __syncthreads();
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS) {
    int place = atomicAdd(counter_of(pair), 1);
    places[pair] = place, sources[place] = pair / top_k;
  }
}
