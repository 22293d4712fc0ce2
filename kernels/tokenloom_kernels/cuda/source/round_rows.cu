// Rounds each row to E4M3 with a scale of its own, in the order that bricks.py gives FP8 weights' inputs.
// A block takes a row.
#include "reduce.cuh"

// To the nearest, ties to even. By hand, since compute capability 8.0 has no such conversion.
DEVICE u32 e4m3_of(float x) {
  float size = fabsf(x);
  u32 bits = __float_as_uint(size), normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  // The last place of 2^14 is that of the subnormals.
  u32 code = size < 0.015625f ? __float_as_uint(size + 16384.0f) & 15 : min((int)normal, 127);
  return code | (__float_as_uint(x) >> 24 & 128);
}

KERNEL round_rows(u8* codes, float* scales, const Vector* x, i64 x_stride, int vectors) {
  Exchange& exchange = static_shared<Exchange>();
  i64 row = blockIdx.x;
  x += row * x_stride;
  float values[8], largest = 1e-30f;
  for (int v = threadIdx.x; v < vectors; v += THREADS) {
    widen(values, x[v]);
    UNROLL for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(values[i]));
  }
  float scale = block_reduce(largest, Max(), exchange) * (1.0f / 448), inverse = 1.0f / scale;
  if (threadIdx.x == 0) scales[row] = scale;
  for (int v = threadIdx.x; v < vectors; v += THREADS) {
    // As a lane's share of a brick: one pair of each of four vectors.
    const u32* pairs = reinterpret_cast<const u32*>(x + v / 4 * 4) + v % 4;
    widen(values, {pairs[0], pairs[4], pairs[8], pairs[12]});
    u64 packed = 0;
    UNROLL for (int i = 0; i < 8; ++i)
      packed |= (u64)e4m3_of(values[i] * inverse) << (i / 4 * 32 + i / 2 % 2 * 8 + i % 2 * 16);
    reinterpret_cast<u64*>(codes)[row * vectors + v] = packed;
  }
}
