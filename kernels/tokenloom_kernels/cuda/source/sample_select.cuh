// Finding the k best of a row without sorting it, and with no look at chunks that can hold none of them.
#include "sample_chunks.cuh"

constexpr int WARPS = THREADS / WARP, RANK_BITS = 32 + ID_BITS, DIGIT_BITS = 9;
static_assert(THREADS == 1 << DIGIT_BITS, "each thread looks after one digit");

// Bit i is for lane i.
DEVICE u32 lanes_where(bool holds) { return warp_reduce((int)((u32)holds << lane()), Sum()); }

// A row's scores or, unless SCORES, its logits.
template <bool SCORES> struct Ranking {
  const float* values;
  const Chunk* chunks;
  int count;

  DEVICE int chunk_count() const { return divide_up(count, CHUNK_IDS); }
  DEVICE Rank best_in(int i) const { return SCORES ? chunks[i].best_score : chunks[i].best_logit; }

  // Calls visit(value, id) for this thread's share of the ids from rank `lowest` up, in the order of the ids.
  template <class Visit> DEVICE void scan(Rank lowest, Visit visit) const {
    NO_UNROLL for (int first = warp(); first < chunk_count(); first += THREADS) {
      // Each lane looks at one of the warp's next chunks.
      int own = first + lane() * WARPS;
      u32 wanted = lanes_where(own < chunk_count() && best_in(own) >= lowest);
      NO_UNROLL for (int chunk = first; wanted; wanted /= 2, chunk += WARPS) {
        if (wanted % 2 == 0) continue;
        float loaded[LANE_IDS];
        UNROLL for (int i = 0; i < LANE_IDS; ++i) loaded[i] = values[min(own_id(chunk, i), count - 1)];
        UNROLL for (int i = 0; i < LANE_IDS; ++i) {
          int id = own_id(chunk, i);
          float value = SCORES ? as_score(loaded[i]) : loaded[i];
          if (id < count && rank_of(value, id) >= lowest) visit(value, id);
        }
      }
    }
  }
};

struct Selection {
  int histogram[THREADS], warp_totals[WARPS];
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

// A rank that exactly k reach, of the k or more that `each` gives to its argument. A radix selection, most
// often of three digits.
template <class Each> DEVICE Rank select(int k, Selection& shared, Each each) {
  Rank prefix = 0;
  NO_UNROLL for (int shift = RANK_BITS - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    shared.histogram[threadIdx.x] = 0;
    __syncthreads();
    each([&](Rank rank) {
      if (Rank digit = (rank ^ prefix) >> shift; digit < THREADS) atomicAdd(&shared.histogram[digit], 1);
    });
    __syncthreads();
    int within = shared.histogram[threadIdx.x], reached = sum_from_here(within);
    if (lane() == 0) shared.warp_totals[warp()] = reached;
    __syncthreads();
    bool higher_warp = lane() > warp() && lane() < WARPS;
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

// A rank that exactly k ids reach, for k from 1 to the row's count. The k best chunks hold them all.
template <bool SCORES> DEVICE Rank threshold_of_best(const Ranking<SCORES>& row, int k, Selection& shared) {
  Rank floor = 0;
  if (k < row.chunk_count())
    floor = select(k, shared, [&](auto tally) {
      for (int chunk = threadIdx.x; chunk < row.chunk_count(); chunk += THREADS) tally(row.best_in(chunk));
    });
  return Max()(floor, select(k, shared, [&](auto tally) {
    row.scan(floor, [&](float value, int id) { tally(rank_of(value, id)); });
  }));
}
