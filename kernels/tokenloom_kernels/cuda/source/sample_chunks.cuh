// What the sampler's two kernels share: ranks, the race, and what is known of each chunk of a row.
//
// A chunk is the ids that a warp loads at once. Its size is fixed, so sums have one order in any batch.
#include "reduce.cuh"

// The records of layout.py.
struct Settings {
  u32 key_low, key_high;
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int top_k, token_count, logprob_count, bias_start, bias_count;
  int history_start, history_count, prompt_count, allowed_start, allowed_count;

  // Whether the scores differ from the logits.
  DEVICE bool adjusts() const { return bias_count || history_count || allowed_count; }
  DEVICE bool cuts_by_top_k() const { return top_k && top_k < token_count; }
};

struct Result {
  int token;
  float logprob;
  int top_ids[MAX_TOP_LOGPROBS];
  float top_logprobs[MAX_TOP_LOGPROBS];
};

// So that differences of scores stay finite.
DEVICE float clamp_score(float score) { return fminf(fmaxf(score, -1e38f), 1e38f); }
// A row that needs no adjusting is read straight from the logits, so the clamp is applied on reading.
DEVICE float as_score(float value) { return value == -INFINITE ? value : clamp_score(value); }

// A score above its id, in 63 bits, so that a greater rank is a higher score, or an equal one at a lower id.
// No id has rank 0.
using Rank = u64;
constexpr int ID_BITS = 31;
constexpr u32 ID_MASK = (1u << ID_BITS) - 1, SIGN = 1u << 31;

DEVICE Rank rank_of(float score, int id) {
  // Adding zero makes -0 equal to 0.
  u32 bits = __float_as_uint(score + 0.0f);
  return (Rank)(bits & SIGN ? ~bits : bits | SIGN) << ID_BITS | (ID_MASK - id);
}

DEVICE int id_of(Rank rank) { return ID_MASK - (rank & ID_MASK); }

DEVICE float score_of(Rank rank) {
  u32 bits = rank >> ID_BITS;
  return __uint_as_float(bits & SIGN ? bits ^ SIGN : ~bits);
}

constexpr int LANE_IDS = CHUNK_IDS / WARP;

DEVICE int own_id(int chunk, int i) { return chunk * CHUNK_IDS + i * WARP + lane(); }

struct alignas(16) Chunk {
  // Among the ids that may be drawn.
  Rank best_score, best_logit;
  // Among all ids: the highest logit, with NaN as infinity, and the sum of e^(logit - peak).
  float peak, total;
  // The sum of the weights, if the chunk's best score weighs 1, and who wins a race within the chunk.
  float mass;
  int leader;
};

// The exponential race: each id waits for a random time of its own, and the greatest weight / time wins.
struct Race {
  u64 key;
  float best, sharpness;

  DEVICE Race(const Settings& settings, float best)
      : key((u64)settings.key_high << 32 | settings.key_low),
        best(best),
        // The limit keeps the best id's weight at 1.
        sharpness(fminf(LOG2_E / settings.temperature, 3e38f)) {}

  DEVICE float weight_of(float score) const {
    return score == -INFINITE ? 0.0f : fast_exp2((score - best) * sharpness);
  }

  // From SplitMix64's output number `id`. The waiting time lies between u and u / (1 - u).
  DEVICE float uniform(int id) const {
    u64 bits = key + (u64)(id + 1) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    return fminf(fmaf((float)(u32)((bits ^ bits >> 31) >> 32), 0x1p-32f, 0x1p-33f), 1 - 0x1p-24f);
  }
};

// The fastest id that one thread has seen. Offer it ids in rising order.
struct Leader {
  float speed = 0;
  int id = 0;

  DEVICE void offer(int other, float weight, float u) {
    // This spares most ids the logarithm.
    if (weight <= speed * u) return;
    float other_speed = weight / -log1pf(-u);
    if (other_speed > speed) speed = other_speed, id = other;
  }
  DEVICE Rank rank() const { return rank_of(speed, id); }
};
