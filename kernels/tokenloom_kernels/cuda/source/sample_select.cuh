// Finding the k best of a row without sorting it.
#include "reduce.cuh"

// A score above its id, in 63 bits, so that a greater rank is a higher score, or an equal one at a lower id.
using Rank = u64;
constexpr int ID_BITS = 31, RANK_BITS = 32 + ID_BITS, DIGIT_BITS = 9;
constexpr u32 ID_MASK = (1u << ID_BITS) - 1, SIGN = 1u << 31;
static_assert(THREADS == 1 << DIGIT_BITS, "each thread looks after one digit");

DEVICE Rank rank_of(float score, int id) {
  // Adding zero makes -0 equal to 0.
  u32 bits = __float_as_uint(score + 0.0f);
  return (Rank)(bits & SIGN ? ~bits : bits | SIGN) << ID_BITS | (ID_MASK - id);
}

DEVICE int id_of(Rank rank) { return ID_MASK - (rank & ID_MASK); }

// Calls visit(value, id) for this thread's share of a row, with several loads in flight.
template <class Visit> DEVICE void scan(const float* row, int count, Visit visit) {
  constexpr int AHEAD = 8;
  NO_UNROLL for (int first = threadIdx.x; first < count; first += AHEAD * THREADS) {
    float values[AHEAD];
    UNROLL for (int i = 0; i < AHEAD; ++i) values[i] = row[min(first + i * THREADS, count - 1)];
    UNROLL for (int i = 0; i < AHEAD; ++i)
      if (first + i * THREADS < count) visit(values[i], first + i * THREADS);
  }
}

struct Selection {
  int histogram[THREADS], warp_totals[THREADS / WARP];
  int digit, above, within;
};

// The sum of `value` over this lane and those above it.
DEVICE int sum_from_here(int value) {
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
    int other = shuffle(value, (lane() + distance) % WARP);
    if (lane() + distance < WARP) value += other;
  }
  return value;
}

// A rank that exactly k ids reach, for k from 1 to count. A radix selection, most often of three digits.
template <class Read>
DEVICE Rank threshold_of_best(const float* row, int count, int k, Read read, Selection& shared) {
  Rank prefix = 0;
  for (int shift = RANK_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    shared.histogram[threadIdx.x] = 0;
    __syncthreads();
    scan(row, count, [&](float value, int id) {
      Rank digit = (rank_of(read(value), id) ^ prefix) >> shift;
      if (digit < THREADS) atomicAdd(&shared.histogram[digit], 1);
    });
    __syncthreads();
    int within = shared.histogram[threadIdx.x], reached = sum_from_here(within);
    if (lane() == 0) shared.warp_totals[warp()] = reached;
    __syncthreads();
    bool higher_warp = lane() > warp() && lane() < THREADS / WARP;
    reached += warp_reduce(higher_warp ? shared.warp_totals[lane()] : 0, Sum());
    if (reached >= k && reached - within < k)
      shared.digit = threadIdx.x, shared.above = reached - within, shared.within = within;
    __syncthreads();
    prefix |= (Rank)shared.digit << shift;
    k -= shared.above;
    if (k == shared.within) break;
  }
  return prefix;
}
