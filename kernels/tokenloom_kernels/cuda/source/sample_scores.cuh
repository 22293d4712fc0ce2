// The records of layout.py, and what bias, constraint and penalties make of a row of logits.
#include "common.cuh"

struct Settings {
  u32 key_low, key_high;
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int top_k, token_count, logprob_count, bias_start, bias_count;
  int history_start, history_count, prompt_count, allowed_start, allowed_count;
};

struct Result {
  int token;
  float logprob;
  int top_ids[MAX_TOP_LOGPROBS];
  float top_logprobs[MAX_TOP_LOGPROBS];
};

// So that differences of scores stay finite.
DEVICE float clamp_score(float score) { return fminf(fmaxf(score, -1e38f), 1e38f); }

// Each word of `scores` first gathers its id's marks: these flags, over a count of uses in the output.
constexpr int SEEN = 1 << 30, BIASED = 1 << 29;

DEVICE void adjust_scores(float* scores, const float* logits, const Settings& settings, const int* lists) {
  int* marks = reinterpret_cast<int*>(scores);
  const int *biases = lists + settings.bias_start, *history = lists + settings.history_start;
  auto adjust = [&](int id, float score) {
    int mark = marks[id], uses = mark % BIASED;
    bool allowed = !settings.allowed_count || (lists[settings.allowed_start + id / 32] >> id % 32 & 1);
    bool banned = !allowed || score == -INFINITE;
    if (mark & SEEN)
      score = score > 0 ? score / settings.repetition_penalty : score * settings.repetition_penalty;
    score = clamp_score(score);
    if (uses) score -= settings.frequency_penalty * uses + settings.presence_penalty;
    marks[id] = __float_as_uint(banned ? -INFINITE : clamp_score(score));
  };
  // A request may hold ids that the tokenizer lacks.
  auto known = [&](int id) { return id >= 0 && id < settings.token_count; };

  for (int id = threadIdx.x; id < settings.token_count; id += THREADS) marks[id] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < settings.bias_count; i += THREADS)
    if (known(biases[2 * i])) atomicOr(&marks[biases[2 * i]], BIASED);
  for (int i = threadIdx.x; i < settings.history_count; i += THREADS) {
    if (!known(history[i])) continue;
    atomicOr(&marks[history[i]], SEEN);
    if (i >= settings.prompt_count) atomicAdd(&marks[history[i]], 1);
  }
  __syncthreads();
  for (int id = threadIdx.x; id < settings.token_count; id += THREADS)
    if (!(marks[id] & BIASED)) adjust(id, logits[id]);
  __syncthreads();
  for (int i = threadIdx.x; i < settings.bias_count; i += THREADS)
    if (int id = biases[2 * i]; known(id)) adjust(id, logits[id] + __uint_as_float(biases[2 * i + 1]));
  __syncthreads();
}
