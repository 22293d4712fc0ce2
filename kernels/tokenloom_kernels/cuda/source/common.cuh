// Types and conversions for all kernels. The launcher defines THREADS, BF16 and the constants of layout.py.
#include "hardware.cuh"

// A kernel that defines RESIDENT_BLOCKS says how many of its blocks share a processor. Otherwise the
// assembler guesses, not knowing its dynamic shared memory, and may spill registers to make room for more.
#ifdef RESIDENT_BLOCKS
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#endif
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INFINITE __uint_as_float(0x7f800000u)
#define LOG2_E 1.4426950408889634f

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr int WARP = 32;

struct Half {
  unsigned short bits;
};

// Eight Halves: the widest load.
struct alignas(16) Vector {
  u32 pairs[4];
};

struct alignas(16) Floats {
  float at[4];
};

DEVICE int lane() { return threadIdx.x % WARP; }
// The remainder changes nothing, but tells the compiler the range.
DEVICE int warp() { return threadIdx.x % THREADS / WARP; }
DEVICE int divide_up(int a, int b) { return (a + b - 1) / b; }

DEVICE float widen(Half x) { return BF16 ? __uint_as_float((u32)x.bits << 16) : widen_float16(x.bits); }
DEVICE Half narrow(float x) { return {(unsigned short)narrow_pair(x, 0.0f)}; }

DEVICE void widen(float (&values)[8], Vector vector) {
  UNROLL for (int i = 0; i < 8; ++i)
    values[i] = widen(Half{(unsigned short)(vector.pairs[i / 2] >> i % 2 * 16)});
}

DEVICE Vector narrow(const float (&values)[8]) {
  Vector vector;
  UNROLL for (int i = 0; i < 4; ++i) vector.pairs[i] = narrow_pair(values[2 * i], values[2 * i + 1]);
  return vector;
}

DEVICE constexpr u32 twice(u32 half) { return half * 0x10001u; }

// Adding -0 keeps the sign of a zero.
DEVICE u32 multiply_pairs(u32 a, u32 b) { return fma_pairs(a, b, twice(0x8000)); }
DEVICE u32 add_pairs(u32 a, u32 b) { return fma_pairs(a, twice(BF16 ? 0x3f80 : 0x3c00), b); }

DEVICE int shuffle(int x, int source) { return shuffle_word(x, source); }
DEVICE float shuffle(float x, int source) {
  return __uint_as_float(shuffle_word(__float_as_uint(x), source));
}
DEVICE u64 shuffle(u64 x, int source) {
  u64 high = shuffle_word(x >> 32, source);
  return high << 32 | shuffle_word((u32)x, source);
}
