// Head norms, rotary embedding and the KV write. A warp takes one head of one row.
#include "reduce.cuh"

KERNEL rotate_and_store(Half* qkv, i64 qkv_stride, Half* cache, const int* cache_slots, const int* positions,
                        const float* rotary, int rotary_width, int query_heads, int key_heads, int size,
                        const float* query_scale, float query_epsilon, const float* key_scale,
                        float key_epsilon) {
  i64 row = blockIdx.x;
  int head = blockIdx.y * (THREADS / WARP) + warp();
  if (head >= query_heads + 2 * key_heads) return;
  bool is_query = head < query_heads, is_value = head >= query_heads + key_heads;

  Half* source = qkv + row * qkv_stride + head * size;
  Half* target = source;
  if (!is_query) {
    int slot = cache_slots[row];
    if (slot == PADDING_SLOT) return;
    // A page has its key heads and then its value heads, as qkv does.
    i64 stored_head = (i64)(slot / PAGE_SIZE) * 2 * key_heads + head - query_heads;
    target = cache + (stored_head * PAGE_SIZE + slot % PAGE_SIZE) * size;
  }

  const float* scale = is_value ? nullptr : is_query ? query_scale : key_scale;
  float factor = 1;
  if (scale) {
    float squares = 0;
    for (int i = lane(); i < size; i += WARP) squares = fmaf(widen(source[i]), widen(source[i]), squares);
    factor = rsqrtf(warp_reduce(squares, Sum()) / size + (is_query ? query_epsilon : key_epsilon));
  }
  auto normed = [&](int i) { return scale ? widen(source[i]) * factor * scale[i] : widen(source[i]); };

  int pairs = is_value ? 0 : rotary_width / 2;
  for (int i = lane(); i < pairs; i += WARP) {
    const float* angles = rotary + (i64)positions[row] * rotary_width;
    float cosine = angles[i], sine = angles[pairs + i], first = normed(i), second = normed(pairs + i);
    target[i] = narrow(first * cosine - second * sine);
    target[pairs + i] = narrow(second * cosine + first * sine);
  }
  for (int i = 2 * pairs + lane(); i < size; i += WARP) target[i] = narrow(normed(i));
}
