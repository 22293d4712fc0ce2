// An element of the KV cache: a Half or, if FP8_CACHE, an E4M3 byte. sm_80 has no instruction for those.
#include "common.cuh"

// Sixteen bytes of the cache, whatever its type.
using Bytes = Vector;

#if FP8_CACHE
using Cached = u8;

// Rounds to the nearest, with ties to even, and saturates at 448.
DEVICE Cached to_cached(float x) {
  u32 sign = __float_as_uint(x) >> 31 << 7;
  float size = fminf(fabsf(x), 448.0f);
  // Below the least normal number, codes count 2^-9, which is the last place of a float near 2^14.
  if (size < 0x1p-6f) return sign | (__float_as_uint(size + 0x1p14f) & 15);
  u32 bits = __float_as_uint(size) - ((127 - 7) << 23);
  return sign | (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
}

// Two of four bytes as a pair of Halves, exactly. Their bits move into place, and a product mends the
// exponent's bias, which works for subnormal numbers too.
DEVICE u32 widen_cached(u32 codes, int which) {
  u32 spread = __byte_perm(codes, 0, which ? 0x3424 : 0x1404);
  u32 pair = (spread & 0x80008000) | (spread & 0x7f007f00) >> (BF16 ? 4 : 1);
  // Times 2^120 or 2^8.
  return multiply_pairs(pair, twice(BF16 ? 0x7b80 : 0x5c00));
}

// `at[0]` holds 16 bytes of the cache, and they become the Halves of `at[0]` and `at[1]`.
DEVICE void widen_in_place(Vector* at) {
  Bytes bytes = at[0];
  UNROLL for (int v = 0; v < 2; ++v) {
    Vector halves;
    UNROLL for (int i = 0; i < 4; ++i) halves.pairs[i] = widen_cached(bytes.pairs[2 * v + i / 2], i % 2);
    at[v] = halves;
  }
}
#else
using Cached = Half;
DEVICE Cached to_cached(float x) { return narrow(x); }
DEVICE void widen_in_place(Vector*) {}
#endif
