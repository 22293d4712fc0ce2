// Chooses each row's experts, and their weights. A warp takes a row, and lane n keeps choice n.
#include "reduce.cuh"

DEVICE float logistic(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * x)); }

// A key that is larger for a better score, and among equal scores for a lower index. Adding 0 turns -0 to 0.
DEVICE u64 key_of(float score, int index) {
  u32 bits = __float_as_uint(score + 0.0f);
  return (u64)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | (u32)(0xffff - index);
}

DEVICE int index_of(u64 key) { return 0xffff - (u32)key; }

KERNEL experts_choose(int* chosen, float* weights, const float* logits, i64 logits_stride,
                      const float* correction, const float* scales, int rows, int experts, int top_k,
                      int sigmoid, int normalize, int groups, int top_groups) {
  i64 row = blockIdx.x * (THREADS / WARP) + warp();
  if (row >= rows) return;
  logits += row * logits_stride;
  int size = experts / groups;
  u32 eligible = ~0u;
  auto score_of = [&](int e) { return (sigmoid ? logistic(logits[e]) : logits[e]) + correction[e]; };
  // No two keys are equal, so the next best is the best below the last, and nothing has to be marked.
  auto best_below = [&](u64 last, int first, int end) {
    u64 best = 0;
    NO_UNROLL for (int e = first + lane(); e < end; e += WARP) {
      u64 key = key_of(score_of(e), e);
      if (key < last && key > best && eligible >> e / size & 1) best = key;
    }
    return warp_reduce(best, Max());
  };

  if (top_groups < groups) {
    u64 own = 0;
    NO_UNROLL for (int g = 0; g < groups; ++g) {
      u64 first = best_below(~0ull, g * size, (g + 1) * size);
      u64 second = best_below(first, g * size, (g + 1) * size);
      if (lane() == g) own = key_of(score_of(index_of(first)) + score_of(index_of(second)), g);
    }
    eligible = 0;
    NO_UNROLL for (int n = 0; n < top_groups; ++n)
      eligible |= 1u << index_of(warp_reduce(eligible >> lane() & 1 ? 0 : own, Max()));
  }
  int expert = 0;
  u64 last = ~0ull;
  NO_UNROLL for (int n = 0; n < top_k; ++n) {
    last = best_below(last, 0, experts);
    if (lane() == n) expert = index_of(last);
  }

  float share = logistic(logits[expert]), whole = 1.0f;
  if (!sigmoid) {
    float top = -INFINITE, sum = 0;
    NO_UNROLL for (int e = lane(); e < experts; e += WARP) top = fmaxf(top, logits[e]);
    top = warp_reduce(top, Max());
    NO_UNROLL for (int e = lane(); e < experts; e += WARP) sum += fast_exp2(LOG2_E * (logits[e] - top));
    share = fast_exp2(LOG2_E * (logits[expert] - top)), whole = warp_reduce(sum, Sum());
  }
  if (normalize) whole = warp_reduce(lane() < top_k ? share : 0.0f, Sum()) + 1e-20f;
  if (lane() >= top_k) return;
  chosen[row * top_k + lane()] = expert;
  weights[row * top_k + lane()] = __fdividef(share, whole) * scales[expert];
}
