// Quantized weights, as bricks.py packs them. Its macros describe one of the formats of blocks.py.
//
// A band is eight outputs: a brick for each 32 inputs, and then [blocks][8] heads, up to a whole Vector.
#include "common.cuh"

#if BITS < 16
enum { UNSIGNED, SIGNED, TABLE, E4M3 };
enum { ONE_HALF, POWER_OF_TWO, SIX_BIT_PAIRS, SIGNED_BYTES, SIGNED_SIX_BITS, FLOAT_AND_ZERO, ONE_FLOAT };

constexpr int LOW_BITS = BITS == 8 ? 8 : 4, HIGH_BITS = BITS - LOW_BITS;

// The codes of 8 outputs for the same 32 inputs, in the order that the tensor cores take them.
// Lane 4g + t has output g at inputs 2t and 2t + 1, and the same plus 8, 16 and 24.
struct alignas(16) Brick {
  struct alignas(LOW_BITS) Codes {
    u32 words[LOW_BITS / 4];
  } low[WARP];
#if BITS == 5
  u8 high[WARP];
#elif BITS == 6
  unsigned short high[WARP];
#endif
};

constexpr int BRICK_VECTORS = sizeof(Brick) / sizeof(Vector);

DEVICE int head_vectors(int inputs) { return divide_up(inputs / BLOCK * HEAD_BYTES, 2); }
DEVICE int band_vectors(int inputs) { return inputs / 32 * BRICK_VECTORS + head_vectors(inputs); }

struct Scale {
  float scale, minimum;
};

DEVICE Scale scale_of(const u8* head, int group) {
  auto half = [&](int at) { return widen_float16(*reinterpret_cast<const unsigned short*>(head + at)); };
  if (SCALES == ONE_HALF) return {half(0), 0.0f};
  if (SCALES == POWER_OF_TWO) return {__uint_as_float((u32)head[0] << 23) * 0.5f, 0.0f};
  if (SCALES == SIGNED_BYTES) return {half(16) * (signed char)head[group], 0.0f};
  if (SCALES == SIGNED_SIX_BITS) {
    int high = head[2 + group / 4] >> group % 4 * 2 & 3, low = head[4 + group / 2] >> group % 2 * 4 & 15;
    return {half(0) * ((high << 4 | low) - 32), 0.0f};
  }
  if (SCALES == SIX_BIT_PAIRS) {
    auto multiple = [&](int which) {
      int first = head[4 + 4 * which + group % 4];
      return group < 4 ? first & 63 : (head[8 + group] >> 4 * which & 15) | first >> 6 << 4;
    };
    return {half(0) * multiple(0), half(2) * multiple(1)};
  }
  u32 word = *reinterpret_cast<const u32*>(head);
  if (SCALES == ONE_FLOAT) return {__uint_as_float(word), 0.0f};
  float scale = __uint_as_float(word & ~255u);
  return {scale, scale * (word & 255)};
}

DEVICE float value_of(u32 code) {
  if (CODES == E4M3) return widen_float16((code & 128) << 8 | (code & 127) << 7) * 256.0f;
  if (CODES == TABLE) code = (u64)(code < 8 ? TABLE_LOW : TABLE_HIGH) >> code % 8 * 8 & 255;
  if (CODES != UNSIGNED) code ^= 128;
  // Writing it into the mantissa of 2^23 avoids a slow conversion.
  return __uint_as_float(0x4b000000u | code) - (float)((1 << 23) + (CODES == UNSIGNED ? ZERO : 128));
}

// One lane's eight weights, as four pairs of Halves. `heads` are those of the block that has input `first`.
DEVICE void dequantize(u32 (&pairs)[4], const Brick& brick, const u8* heads, u32 first, int owner,
                       float factor = 1.0f) {
  Brick::Codes low = brick.low[owner];
  u32 high = 0;
#if BITS == 5 || BITS == 6
  high = brick.high[owner];
#endif
  float weights[8];
  UNROLL for (int i = 0; i < 8; ++i) {
    Scale group = scale_of(heads + owner / 4 * HEAD_BYTES, first % BLOCK / GROUP + i * 4 / GROUP);
    u32 code = low.words[i * LOW_BITS / 32] >> i * LOW_BITS % 32 & ((1 << LOW_BITS) - 1);
    code |= (high >> i * HIGH_BITS & ((1 << HIGH_BITS) - 1)) << LOW_BITS;
    weights[i] = value_of(code) * (group.scale * factor);
    if (SCALES == SIX_BIT_PAIRS || SCALES == FLOAT_AND_ZERO) weights[i] -= group.minimum * factor;
  }
  UNROLL for (int i = 0; i < 4; ++i) pairs[i] = narrow_pair(weights[2 * i], weights[2 * i + 1]);
}
#else
DEVICE int band_vectors(int inputs) { return inputs / 8; }
#endif
