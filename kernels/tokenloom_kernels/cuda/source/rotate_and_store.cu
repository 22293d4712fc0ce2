// Head norms, rotary embedding and the KV write. A warp takes one head of one row, and a lane up to
// LANE_PAIRS pairs of its elements.
#include "cached.cuh"
#include "reduce.cuh"

KERNEL rotate_and_store(Half* qkv, i64 qkv_stride, u8* cache, i64 cache_stride, const int* cache_slots,
                        const int* positions, const float* rotary, int rotary_width, int query_heads,
                        int key_heads, int value_heads, int size, int query_spacing, int keys_as_values,
                        const float* query_scale, float query_epsilon, const float* key_scale,
                        float key_epsilon, const float* value_scale, float value_epsilon) {
  i64 row = blockIdx.x;
  int head = blockIdx.y * (THREADS / WARP) + warp();
  if (head >= query_heads + key_heads + value_heads) return;
  bool is_query = head < query_heads, is_value = head >= query_heads + key_heads;
  int later_head = head - query_heads - (is_value && keys_as_values ? key_heads : 0);
  Half* source = qkv + row * qkv_stride;
  source += is_query ? head * query_spacing : query_heads * query_spacing + later_head * size;
  const float* scale = is_value ? value_scale : is_query ? query_scale : key_scale;
  float epsilon = is_value ? value_epsilon : is_query ? query_epsilon : key_epsilon;
  int slot = cache_slots[row], rotated = is_value ? 0 : rotary_width / 2;
  const float* angles = rotary + (i64)positions[row] * rotary_width;
  // Where the two elements of a pair are. Those past the rotary width pair with their neighbours.
  auto place = [&](int pair, int side) { return pair < rotated ? pair + side * rotated : 2 * pair + side; };

  // Every load comes before any store, so that they overlap although the target may be the source.
  float x[LANE_PAIRS][2] = {}, scales[LANE_PAIRS][2] = {}, turns[LANE_PAIRS][2] = {}, squares = 0;
  UNROLL for (int i = 0; i < LANE_PAIRS; ++i)
    UNROLL for (int side = 0; side < 2; ++side) {
      int pair = i * WARP + lane(), at = place(pair, side);
      if (pair < size / 2) x[i][side] = widen(source[at]);
      if (pair < size / 2 && scale) scales[i][side] = scale[at];
      if (pair < rotated) turns[i][side] = angles[at];
    }
  if (scale) {
    UNROLL for (int i = 0; i < 2 * LANE_PAIRS; ++i) squares = fmaf(x[i / 2][i % 2], x[i / 2][i % 2], squares);
    float factor = rsqrtf(warp_reduce(squares, Sum()) / size + epsilon);
    UNROLL for (int i = 0; i < 2 * LANE_PAIRS; ++i) x[i / 2][i % 2] *= factor * scales[i / 2][i % 2];
  }

  if (slot == PADDING_SLOT) return;
  // A page has its key heads and then its value heads, as qkv does.
  Cached* stored = reinterpret_cast<Cached*>(cache + slot / PAGE_SIZE * cache_stride);
  stored += ((head - query_heads) * PAGE_SIZE + slot % PAGE_SIZE) * size;
  auto write = [&](int at, float value) {
    if (is_query) source[at] = narrow(value);
    else stored[at] = to_cached(value);
  };
  UNROLL for (int i = 0; i < LANE_PAIRS; ++i) {
    int pair = i * WARP + lane();
    if (pair >= size / 2) break;
    float first = x[i][0], second = x[i][1], cosine = turns[i][0], sine = turns[i][1];
    write(place(pair, 0), pair < rotated ? first * cosine - second * sine : first);
    write(place(pair, 1), pair < rotated ? second * cosine + first * sine : second);
  }
}
