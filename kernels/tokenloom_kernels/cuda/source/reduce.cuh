// Reductions in a fixed order. Every thread that takes part gets the result.
#include "common.cuh"

struct Sum {
  template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Max {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  DEVICE u64 operator()(u64 a, u64 b) const { return a > b ? a : b; }
};

// Over each run of LANES lanes.
template <int LANES = WARP, class T, class Op> DEVICE T warp_reduce(T value, Op op) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2)
    value = op(value, shuffle(value, lane() ^ distance));
  return value;
}

// Shared memory with a word for each warp.
struct Exchange {
  u64 words[THREADS / WARP];
};

template <class T, class Op> DEVICE T block_reduce(T value, Op op, Exchange& exchange) {
  constexpr int WARPS = THREADS / WARP;
  T* by_warp = reinterpret_cast<T*>(exchange.words);
  value = warp_reduce(value, op);
  if (lane() == 0) by_warp[warp()] = value;
  __syncthreads();
  value = by_warp[lane() % WARPS];
  __syncthreads();
  return warp_reduce<WARPS>(value, op);
}
