// Quantized weights, as products.py packs them: [outputs / 8][inputs / 32] bricks. BITS is 8 or 4.
#include "common.cuh"

// The GGUF blocks of 8 outputs for the same 32 inputs, in the order that the tensor cores take them.
// Lane 4g + t has output g at inputs 2t and 2t + 1, and the same plus 8, 16 and 24.
struct alignas(16) Brick {
  unsigned short scales[8];
  struct alignas(BITS) Integers {
    u32 words[BITS / 4];
  } lanes[WARP];
};

// One lane's eight weights, as four pairs of Halves.
DEVICE void dequantize(u32 (&pairs)[4], const Brick& brick, int owner, float factor = 1.0f) {
  float scale = widen_float16(brick.scales[owner / 4]) * factor, weights[8];
  Brick::Integers integers = brick.lanes[owner];
  UNROLL for (int i = 0; i < 8; ++i) {
    // Each is stored plus half its range. Writing it into the mantissa of 2^23 avoids a slow conversion.
    u32 stored = (integers.words[i * BITS / 32] >> (i * BITS % 32)) & ((1 << BITS) - 1);
    weights[i] = (__uint_as_float(0x4b000000u | stored) - (float)((1 << 23) + (1 << BITS) / 2)) * scale;
  }
  UNROLL for (int i = 0; i < 4; ++i) pairs[i] = narrow_pair(weights[2 * i], weights[2 * i + 1]);
}
