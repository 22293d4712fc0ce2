// Draws a token for each row, as reference_sampler.py defines it, with no sort. A block takes a row.
#include "sample_scores.cuh"
#include "sample_select.cuh"

struct Shared {
  Exchange exchange;
  Selection selection;
  Rank top[MAX_TOP_LOGPROBS];
  int top_count;
};

// A row that needs no adjusting is read straight from the logits, so the clamp is applied on reading.
struct AsScore {
  DEVICE float operator()(float value) const { return value == -INFINITE ? value : clamp_score(value); }
};

// From SplitMix64's output number `id`.
DEVICE float uniform(u64 key, int id) {
  u64 bits = key + (u64)(id + 1) * 0x9E3779B97F4A7C15ull;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  return fminf(fmaf((float)(u32)((bits ^ bits >> 31) >> 32), 0x1p-32f, 0x1p-33f), 1 - 0x1p-24f);
}

// The exponential race. Top-p needs no threshold: a winner inside the nucleus is also the nucleus's winner,
// and one outside rules out itself and all below it, so the race is run again among the rest.
DEVICE int draw(const float* scores, float best, const Settings& settings, Shared& shared) {
  AsScore as_score;
  int count = settings.token_count;
  u64 key = (u64)settings.key_high << 32 | settings.key_low;
  // Both limits keep the best id in the race, which is what makes the loop below end.
  float sharpness = fminf(LOG2_E / settings.temperature, 3e38f), min_p = fminf(settings.min_p, 1.0f);
  auto weight_of = [&](float score) {
    return score == -INFINITE ? 0.0f : fast_exp2((score - best) * sharpness);
  };

  Rank lowest = 0;
  if (settings.top_k && settings.top_k < count)
    lowest = threshold_of_best(scores, count, settings.top_k, as_score, shared.selection);
  auto mass_from = [&](Rank first) {
    float mass = 0;
    scan(scores, count, [&](float value, int id) {
      if (rank_of(as_score(value), id) >= first) mass += weight_of(as_score(value));
    });
    return block_reduce(mass, Sum(), shared.exchange);
  };
  float nucleus = settings.top_p < 1 ? settings.top_p * mass_from(lowest) : 0.0f;

  while (true) {
    float fastest = 0;
    int leader = 0;
    scan(scores, count, [&](float value, int id) {
      float weight = weight_of(as_score(value));
      if (weight < min_p || rank_of(as_score(value), id) < lowest) return;
      // The waiting time is at least u, which spares most ids the logarithm.
      float u = uniform(key, id);
      if (weight <= fastest * u) return;
      float speed = weight / -log1pf(-u);
      if (speed > fastest) fastest = speed, leader = id;
    });
    int winner = id_of(block_reduce(rank_of(fastest, leader), Max(), shared.exchange));
    if (!(settings.top_p < 1)) return winner;
    lowest = rank_of(as_score(scores[winner]), winner) + 1;
    float ahead = mass_from(lowest);
    if (ahead == 0 || !(ahead >= nucleus)) return winner;
  }
}

DEVICE void write_logprobs(Result& result, int token, const float* logits, int vocabulary, float peak,
                           const Settings& settings, Shared& shared) {
  if (threadIdx.x == 0) shared.top_count = 0;
  float total = 0;
  scan(logits, vocabulary, [&](float logit, int) { total += fast_exp2((logit - peak) * LOG2_E); });
  float log_total = logf(block_reduce(total, Sum(), shared.exchange));
  if (threadIdx.x == 0) result.logprob = logits[token] - peak - log_total;

  int count = settings.token_count, listed = min(min(settings.logprob_count - 1, MAX_TOP_LOGPROBS), count);
  if (listed == 0) return;
  Rank lowest = threshold_of_best(logits, count, listed, [](float logit) { return logit; }, shared.selection);
  scan(logits, count, [&](float logit, int id) {
    if (rank_of(logit, id) >= lowest) shared.top[atomicAdd(&shared.top_count, 1)] = rank_of(logit, id);
  });
  __syncthreads();
  if (threadIdx.x >= listed) return;
  Rank own = shared.top[threadIdx.x];
  int place = 0;
  for (int i = 0; i < listed; ++i) place += shared.top[i] > own;
  result.top_ids[place] = id_of(own);
  result.top_logprobs[place] = logits[id_of(own)] - peak - log_total;
}

// `scratch` is [rows, vocabulary].
KERNEL sample(Result* results, float* scratch, const float* logits, i64 logits_stride,
              const Settings* all_settings, const int* lists, int vocabulary) {
  Shared& shared = static_shared<Shared>();
  i64 row = blockIdx.x;
  const Settings& settings = all_settings[row];
  Result& result = results[row];
  logits += row * logits_stride;
  if (threadIdx.x == 0) result.token = NO_TOKEN;

  AsScore as_score;
  int count = settings.token_count, leader = 0;
  float peak = -INFINITE, best = -INFINITE;
  auto compete = [&](float value, int id) {
    if (id < count && as_score(value) > best) best = as_score(value), leader = id;
  };
  scan(logits, vocabulary, [&](float logit, int id) {
    peak = fmaxf(peak, logit == logit ? logit : INFINITE);
    compete(logit, id);
  });
  peak = block_reduce(peak, Max(), shared.exchange);
  if (fabsf(peak) == INFINITE) return;

  const float* scores = logits;
  if (settings.bias_count || settings.history_count || settings.allowed_count) {
    scores = scratch + row * vocabulary;
    adjust_scores(scratch + row * vocabulary, logits, settings, lists);
    best = -INFINITE;
    scan(scores, count, compete);
  }
  Rank first = block_reduce(rank_of(best, leader), Max(), shared.exchange);
  if (first <= rank_of(-INFINITE, 0)) return;

  int token = id_of(first);
  if (settings.temperature != 0) token = draw(scores, as_score(scores[token]), settings, shared);
  if (threadIdx.x == 0) result.token = token;
  if (settings.logprob_count) write_logprobs(result, token, logits, vocabulary, peak, settings, shared);
}
