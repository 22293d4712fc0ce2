// The sampler's pass over every logit. The grid is (rows, spans of ids), and a warp describes one chunk.
#include "sample_chunks.cuh"

constexpr int SPAN = THREADS * LANE_IDS;
// An id's mark is this flag, over a count of its uses in the output.
constexpr int SEEN = 1 << 30;

struct Shared {
  int marks[SPAN];
  float biases[SPAN];
};

// Spreads what the row's lists say about this block's ids.
DEVICE void gather(Shared& shared, const Settings& settings, const int* lists) {
  const int *biases = lists + settings.bias_start, *history = lists + settings.history_start;
  // A request may hold any id, and those below the span wrap around to places beyond it.
  auto place_of = [&](int id) { return (u32)id - blockIdx.y * SPAN; };
  for (int i = threadIdx.x; i < SPAN; i += THREADS) shared.marks[i] = 0, shared.biases[i] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < settings.bias_count; i += THREADS)
    if (u32 at = place_of(biases[2 * i]); at < SPAN) shared.biases[at] = __uint_as_float(biases[2 * i + 1]);
  for (int i = threadIdx.x; i < settings.history_count; i += THREADS)
    if (u32 at = place_of(history[i]); at < SPAN) {
      atomicOr(&shared.marks[at], SEEN);
      if (i >= settings.prompt_count) atomicAdd(&shared.marks[at], 1);
    }
  __syncthreads();
}

// What bias, constraint and penalties make of a logit.
DEVICE float adjusted(float logit, int id, const Shared& shared, const Settings& settings, const int* lists) {
  int mark = shared.marks[id % SPAN], uses = mark % SEEN;
  float score = logit + shared.biases[id % SPAN];
  bool allowed = !settings.allowed_count || (lists[settings.allowed_start + id / 32] >> id % 32 & 1);
  if (!allowed || score == -INFINITE) return -INFINITE;
  if (mark & SEEN)
    score = score > 0 ? score / settings.repetition_penalty : score * settings.repetition_penalty;
  score = clamp_score(score);
  if (uses) score -= settings.frequency_penalty * uses + settings.presence_penalty;
  return clamp_score(score);
}

DEVICE Rank best_of(const float (&values)[LANE_IDS], int chunk, int count) {
  float best = values[0];
  int leader = own_id(chunk, 0);
  UNROLL for (int i = 1; i < LANE_IDS; ++i)
    if (own_id(chunk, i) < count && values[i] > best) best = values[i], leader = own_id(chunk, i);
  return warp_reduce(leader < count ? rank_of(best, leader) : 0, Max());
}

DEVICE void run_race(Chunk& found, const float (&scores)[LANE_IDS], int chunk, const Settings& settings) {
  Race race(settings, score_of(found.best_score));
  float weights[LANE_IDS], uniforms[LANE_IDS], mass = 0, assured = 0;
  UNROLL for (int i = 0; i < LANE_IDS; ++i) {
    mass += weights[i] = race.weight_of(scores[i]);
    uniforms[i] = race.uniform(own_id(chunk, i));
    assured = fmaxf(assured, __fdividef(weights[i] * (1 - uniforms[i]), uniforms[i]));
  }
  found.mass = warp_reduce(mass, Sum());
  // Some id is at least this fast, even after rounding, so only one or two need their exact speed.
  assured = 0.999f * warp_reduce(assured, Max());
  Leader leader;
  UNROLL for (int i = 0; i < LANE_IDS; ++i)
    if (weights[i] >= assured * uniforms[i]) leader.offer(own_id(chunk, i), weights[i], uniforms[i]);
  found.leader = id_of(warp_reduce(leader.rank(), Max()));
}

// `chunks` is [rows, chunks]. `all_scores` is [rows, vocabulary], and is written for the rows that adjust.
KERNEL sample_survey(Chunk* chunks, float* all_scores, const float* logits, i64 logits_stride,
                     const Settings* all_settings, const int* lists, int vocabulary) {
  Shared& shared = static_shared<Shared>();
  i64 row = blockIdx.x;
  const Settings& settings = all_settings[row];
  int chunk = blockIdx.y * (THREADS / WARP) + warp(), count = settings.token_count;
  float values[LANE_IDS];
  UNROLL for (int i = 0; i < LANE_IDS; ++i)
    values[i] = own_id(chunk, i) < vocabulary ? logits[row * logits_stride + own_id(chunk, i)] : -INFINITE;
  if (settings.adjusts()) gather(shared, settings, lists);
  if (chunk * CHUNK_IDS >= vocabulary) return;

  Chunk found = {0, 0, -INFINITE};
  UNROLL for (float logit : values) found.peak = fmaxf(found.peak, logit == logit ? logit : INFINITE);
  found.peak = warp_reduce(found.peak, Max());
  if (settings.logprob_count) {
    UNROLL for (float logit : values)
      if (logit != -INFINITE) found.total += fast_exp2((logit - found.peak) * LOG2_E);
    found.total = warp_reduce(found.total, Sum());
    found.best_logit = best_of(values, chunk, count);
  }

  UNROLL for (int i = 0; i < LANE_IDS; ++i) {
    int id = own_id(chunk, i);
    if (id >= count) values[i] = -INFINITE;
    else if (!settings.adjusts()) values[i] = as_score(values[i]);
    else all_scores[row * vocabulary + id] = values[i] = adjusted(values[i], id, shared, settings, lists);
  }
  found.best_score = best_of(values, chunk, count);
  // Under top-k, few ids will run.
  if (settings.temperature != 0 && !settings.cuts_by_top_k()) run_race(found, values, chunk, settings);
  if (lane() == 0) chunks[row * divide_up(vocabulary, CHUNK_IDS) + chunk] = found;
}
