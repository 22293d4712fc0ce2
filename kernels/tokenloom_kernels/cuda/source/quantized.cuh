// Quantized weights, as bricks.py packs them. Its macros describe one of the formats of blocks.py.
//
// A band is eight outputs. Its codes are a brick for each 32 inputs. Its heads lie in another array, as
// [blocks][8], up to a whole Vector.
#include "common.cuh"

#if BITS < 16
enum { UNSIGNED, SIGNED, TABLE, E4M3, TWICE_E2M1 };
enum { ONE_HALF, POWER_OF_TWO, SIX_BIT_PAIRS, SIGNED_BYTES, SIGNED_SIX_BITS, FLOAT_AND_ZERO, ONE_FLOAT };

constexpr int LOW_BITS = BITS == 8 ? 8 : 4, HIGH_BITS = BITS - LOW_BITS;
constexpr bool HAS_MINIMUM = SCALES == SIX_BIT_PAIRS || SCALES == FLOAT_AND_ZERO;

// One lane's four pairs. A pair's two codes lie 16 bits apart, so that one mask picks out both.
struct alignas(LOW_BITS) LowBits {
  u32 words[LOW_BITS / 4];
};

// The codes of 8 outputs for the same 32 inputs, in the order that the tensor cores take them.
// Lane 4g + t has output g at inputs 2t and 2t + 1, and the same plus 8, 16 and 24.
struct alignas(16) Brick {
  LowBits low[WARP];
  // The pairs' first codes have the lower half of each, and their second codes the upper.
#if BITS == 5
  u8 high[WARP];
#elif BITS == 6
  unsigned short high[WARP];
#endif
};

struct Codes {
  LowBits low;
  u32 high;
};

DEVICE Codes codes_of(const Brick& brick, int owner) {
#if BITS == 5 || BITS == 6
  u32 high = brick.high[owner];
  return {brick.low[owner], high | high << (16 - 4 * HIGH_BITS)};
#else
  return {brick.low[owner], 0};
#endif
}

DEVICE int head_vectors(int inputs) { return divide_up(inputs / BLOCK * HEAD_BYTES, 2); }

// The same from global memory. There, E4M3 codes lie output by output, as cuBLAS reads them.
DEVICE Codes codes_of(const u8* band, int inputs, int brick, int owner) {
  if (CODES != E4M3) return codes_of(reinterpret_cast<const Brick*>(band)[brick], owner);
  return {reinterpret_cast<const LowBits*>(band + owner / 4 * inputs)[4 * brick + owner % 4], 0};
}

struct Scale {
  float scale, minimum;
};

DEVICE Scale scale_of(const u8* head, u32 group) {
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

// The Half whose last place is worth 1. An integer written into its mantissa needs no conversion.
constexpr u32 MAGIC = BF16 ? 0x4300 : 0x6400;

// Moves the bits of `word` up by `distance`, which may be negative.
DEVICE u32 moved(u32 word, int distance) { return distance < 0 ? word >> -distance : word << distance; }

// A narrow float's bits go to their places in a Half, and a power of two makes up for the wider exponent.
template <int EXPONENT, int MANTISSA> DEVICE u32 float_values(u32 word, int shift, int doublings) {
  constexpr int WIDTH = EXPONENT + MANTISSA, FRACTION = BF16 ? 7 : 10, BIAS = BF16 ? 127 : 15;
  constexpr u32 MASK = ((1 << WIDTH) - 1) << (FRACTION - MANTISSA);
  u32 signs = moved(word, 15 - WIDTH - shift) & twice(0x8000);
  u32 tiny = mask_and_set(moved(word, FRACTION - MANTISSA - shift), twice(MASK), signs);
  return multiply_pairs(tiny, twice((2 * BIAS + 1 - (1 << (EXPONENT - 1)) + doublings) << FRACTION));
}

// The values of one pair of codes, before any scale. Halves hold them exactly.
DEVICE u32 values_of(Codes codes, int pair) {
  int shift = pair * LOW_BITS % 16;
  u32 word = codes.low.words[pair * LOW_BITS / 16];
  if (CODES == E4M3) return float_values<4, 3>(word, shift, 0);
  if (CODES == TWICE_E2M1) return float_values<2, 1>(word, shift, 1);
  word >>= shift;
  constexpr bool BYTES = BITS == 8 || CODES == TABLE;
  if (CODES == TABLE) {
    // Looks each code up in both halves of the table, and lets its top bit choose.
    u32 picks = __byte_perm(word, 0, 0x0020) & 0x0707, upper = (word >> 3 & twice(1)) * 255;
    u32 low = __byte_perm((u32)TABLE_LOW, (u64)TABLE_LOW >> 32, picks);
    u32 high = __byte_perm((u32)TABLE_HIGH, (u64)TABLE_HIGH >> 32, picks);
    word = (low & ~upper) | (high & upper);
  }
  if (BYTES && BF16) {
    // A byte is one bit too long for the mantissa. Its top bit chooses what is subtracted.
    u32 low = mask_and_set(word, twice(127), twice(MAGIC));
    if (CODES == UNSIGNED) word = ~word;
    u32 values = add_pairs(low, mask_and_set(word, twice(128), twice(0x8000 | MAGIC)));
    return CODES == UNSIGNED ? add_pairs(values, twice(MAGIC)) : values;
  }
  if (BYTES && CODES != UNSIGNED) word ^= twice(128);
  u32 biased = mask_and_set(word, twice(BYTES ? 255 : 15), twice(MAGIC));
  if (HIGH_BITS)
    biased = mask_and_set(moved(codes.high, 4 - pair * HIGH_BITS), twice((1 << BITS) - 16), biased);
  return add_pairs(biased, twice(0x8000 | MAGIC | (CODES == UNSIGNED ? ZERO : 128)));
}

// One lane's eight weights, each rounded once, as four pairs. `groups` are the scales from the brick's start.
DEVICE void dequantize(u32 (&pairs)[4], Codes codes, const Scale* groups) {
  UNROLL for (int i = 0; i < 4; ++i) {
    Scale group = groups[8 * i / GROUP];
    u32 values = values_of(codes, i);
    if (SCALES == (BF16 ? POWER_OF_TWO : ONE_HALF)) {
      pairs[i] = multiply_pairs(values, narrow_pair(group.scale, group.scale));
    } else if (SCALES == ONE_HALF && CODES == UNSIGNED) {
      // A float16 is the sum of two bfloat16s, and a short code times the smaller is exact.
      float large = __uint_as_float(__float_as_uint(group.scale) & 0xffff0000), small = group.scale - large;
      u32 rest = multiply_pairs(values, narrow_pair(small, small));
      pairs[i] = fma_pairs(values, narrow_pair(large, large), rest);
    } else {
      auto weight = [&](u32 bits) {
        float value = widen(Half{(unsigned short)bits});
        return HAS_MINIMUM ? fmaf(value, group.scale, -group.minimum) : value * group.scale;
      };
      pairs[i] = narrow_pair(weight(values), weight(values >> 16));
    }
  }
}
#endif
