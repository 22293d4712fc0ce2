// Draws a token for each row, as reference_sampler.py defines it, with no sort. A block takes a row. It works
// from what sample_survey.cu found, and reads again only the chunks that can change the outcome.
#include "sample_select.cuh"

struct Shared {
  Exchange exchange;
  Selection selection;
  Rank top[MAX_TOP_LOGPROBS];
  int top_count;
};

// A winner that is within the limits is also the winner among those that are. So top-p needs no threshold: a
// winner outside the nucleus rules out itself and all below it, and the race is run again among the rest.
DEVICE int draw(const Ranking<true>& scores, float best, const Settings& settings, Shared& shared) {
  Race race(settings, best);
  // This limit keeps the best id in the race, which is what makes the last loop end.
  float min_p = fminf(settings.min_p, 1.0f);
  auto score_at = [&](int id) { return as_score(scores.values[id]); };
  auto winner_of = [&](Leader leader) { return id_of(block_reduce(leader.rank(), Max(), shared.exchange)); };
  auto mass_from = [&](Rank lowest) {
    float mass = 0;
    scores.scan(lowest, [&](float score, int) { mass += race.weight_of(score); });
    return block_reduce(mass, Sum(), shared.exchange);
  };

  Rank lowest = 0;
  float mass = 0;
  int winner = NO_TOKEN;
  if (settings.cuts_by_top_k()) {
    lowest = threshold_of_best(scores, settings.top_k, shared.selection);
    if (settings.top_p < 1) mass = mass_from(lowest);
  } else {
    Leader leader;
    for (int i = threadIdx.x; i < scores.chunk_count(); i += THREADS) {
      const Chunk& chunk = scores.chunks[i];
      mass += chunk.mass * race.weight_of(score_of(chunk.best_score));
      if (chunk.mass > 0)
        leader.offer(chunk.leader, race.weight_of(score_at(chunk.leader)), race.uniform(chunk.leader));
    }
    mass = block_reduce(mass, Sum(), shared.exchange);
    winner = winner_of(leader);
    if (race.weight_of(score_at(winner)) < min_p)
      lowest = rank_of(score_at(winner), winner), winner = NO_TOKEN;
  }

  for (;; winner = NO_TOKEN) {
    if (winner == NO_TOKEN) {
      Leader leader;
      scores.scan(lowest, [&](float score, int id) {
        if (float weight = race.weight_of(score); weight >= min_p) leader.offer(id, weight, race.uniform(id));
      });
      winner = winner_of(leader);
    }
    if (!(settings.top_p < 1)) return winner;
    lowest = rank_of(score_at(winner), winner) + 1;
    float ahead = mass_from(lowest);
    if (ahead == 0 || !(ahead >= settings.top_p * mass)) return winner;
  }
}

// The total covers the whole vocabulary, and the list only the ids that may be drawn.
DEVICE void write_logprobs(Result& result, int token, const Ranking<false>& logits, int all_chunks,
                           float peak, const Settings& settings, Shared& shared) {
  if (threadIdx.x == 0) shared.top_count = 0;
  float total = 0;
  for (int i = threadIdx.x; i < all_chunks; i += THREADS)
    total += logits.chunks[i].total * fast_exp2((logits.chunks[i].peak - peak) * LOG2_E);
  float log_total = logf(block_reduce(total, Sum(), shared.exchange));
  if (threadIdx.x == 0) result.logprob = logits.values[token] - peak - log_total;

  int listed = min(min(settings.logprob_count - 1, MAX_TOP_LOGPROBS), logits.count);
  if (listed == 0) return;
  logits.scan(threshold_of_best(logits, listed, shared.selection),
              [&](float logit, int id) { shared.top[atomicAdd(&shared.top_count, 1)] = rank_of(logit, id); });
  __syncthreads();
  if (threadIdx.x >= listed) return;
  Rank own = shared.top[threadIdx.x];
  int place = 0;
  for (int i = 0; i < listed; ++i) place += shared.top[i] > own;
  result.top_ids[place] = id_of(own);
  result.top_logprobs[place] = score_of(own) - peak - log_total;
}

KERNEL sample(Result* results, const Chunk* chunks, const float* all_scores, const float* logits,
              i64 logits_stride, const Settings* all_settings, int vocabulary) {
  Shared& shared = static_shared<Shared>();
  i64 row = blockIdx.x;
  const Settings& settings = all_settings[row];
  Result& result = results[row];
  int all_chunks = divide_up(vocabulary, CHUNK_IDS), count = settings.token_count;
  logits += row * logits_stride, chunks += row * all_chunks;
  if (threadIdx.x == 0) result.token = NO_TOKEN;

  float peak = -INFINITE;
  Rank best = 0;
  for (int i = threadIdx.x; i < all_chunks; i += THREADS)
    peak = fmaxf(peak, chunks[i].peak), best = Max()(best, chunks[i].best_score);
  peak = block_reduce(peak, Max(), shared.exchange);
  best = block_reduce(best, Max(), shared.exchange);
  if (fabsf(peak) == INFINITE || best <= rank_of(-INFINITE, 0)) return;

  const float* scores = settings.adjusts() ? all_scores + row * vocabulary : logits;
  int token = id_of(best);
  if (settings.temperature != 0) token = draw({scores, chunks, count}, score_of(best), settings, shared);
  if (threadIdx.x == 0) result.token = token;
  if (settings.logprob_count)
    write_logprobs(result, token, {logits, chunks, count}, all_chunks, peak, settings, shared);
}
