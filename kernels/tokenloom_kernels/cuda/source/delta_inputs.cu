// The part of the delta rule that needs no state: queries and keys of length 1, and each head's factors.
// A warp takes one key head of one row. The grid is (rows, runs of key heads).
#include "recurrence.cuh"

KERNEL delta_inputs(float* scaled, Floats* factors, const Half* qkv, i64 qkv_stride, const Half* ba,
                    i64 ba_stride, const float* rate, const float* rate_bias, int keys, int key_size,
                    int values, float query_scale, float epsilon) {
  i64 row = blockIdx.x;
  int head = blockIdx.y * (THREADS / WARP) + warp();
  if (head >= keys) return;
  const Half *query = qkv + row * qkv_stride + head * key_size, *key = query + keys * key_size;
  float query_squares = 0, key_squares = 0, overlap = 0;
  for (int i = lane(); i < key_size; i += WARP) {
    float q = widen(query[i]), k = widen(key[i]);
    query_squares = fmaf(q, q, query_squares), key_squares = fmaf(k, k, key_squares);
    overlap = fmaf(q, k, overlap);
  }
  query_scale *= rsqrtf(warp_reduce(query_squares, Sum()) + epsilon);
  float key_scale = rsqrtf(warp_reduce(key_squares, Sum()) + epsilon);
  overlap = warp_reduce(overlap, Sum()) * query_scale * key_scale;

  scaled += (row * keys + head) * 2 * key_size;
  for (int i = lane(); i < key_size; i += WARP)
    scaled[i] = widen(query[i]) * query_scale, scaled[key_size + i] = widen(key[i]) * key_scale;
  int served = values / keys;
  for (int value = head * served + lane(); value < (head + 1) * served; value += WARP) {
    float a = widen(ba[row * ba_stride + values + value]) + rate_bias[value];
    float softplus = fmaxf(a, 0.0f) + log1pf(fast_exp2(-LOG2_E * fabsf(a)));
    Floats own = {};
    own.at[STRENGTH] = sigmoid(widen(ba[row * ba_stride + value]));
    own.at[DECAY] = fast_exp2(-LOG2_E * rate[value] * softplus);
    own.at[QUERY_TIMES_KEY] = overlap;
    factors[row * values + value] = own;
  }
}
