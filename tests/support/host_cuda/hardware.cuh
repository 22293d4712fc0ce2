// The host's version of hardware.cuh, and of the CUDA built-ins that the kernels use.
#include <runtime.h>

#define DEVICE inline
#define __global__
#define __launch_bounds__(...)

inline void __syncthreads() { host_barrier(); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
extern "C" float fmaf(float, float, float), fmaxf(float, float), fminf(float, float);
extern "C" float fabsf(float), logf(float), log1pf(float);

// Fibers switch only at barriers and warp operations.
inline int atomicAdd(int* at, int value) { return (*at += value) - value; }
inline void atomicOr(int* at, int value) { *at |= value; }
inline void __threadfence() {}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  if (selectors & 0x8888) host_fail("a byte selector is above 7");
  unsigned long bytes = (unsigned long)high << 32 | low, result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline float widen_float16(unsigned short bits) { return host_widen_float16(bits); }
inline unsigned narrow_pair(float low, float high) {
  return host_narrow(low, BF16) | host_narrow(high, BF16) << 16;
}
inline unsigned fma_pairs(unsigned a, unsigned b, unsigned c) { return host_fma_pairs(a, b, c, BF16); }
inline unsigned mask_and_set(unsigned word, unsigned mask, unsigned bits) { return (word & mask) | bits; }
inline float fast_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline unsigned shuffle_word(unsigned word, int source) { return host_shuffle(word, source); }
template <class T> T& static_shared() { return *static_cast<T*>(host_shared(sizeof(T), false)); }
template <class T> T& dynamic_shared() { return *static_cast<T*>(host_shared(sizeof(T), true)); }
inline void copy_async(void* target, const void* source, bool wanted) {
  host_copy_async(target, source, wanted);
}
inline void commit_copies() { host_commit_copies(); }
template <int PENDING> void wait_copies() { host_wait_copies(PENDING); }
inline void load_matrices(unsigned (&m)[4], const void* row) { host_load_matrices(m, row, false); }
inline void load_matrices_transposed(unsigned (&m)[4], const void* row) { host_load_matrices(m, row, true); }
inline void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  host_multiply_add(c, a, b0, b1, BF16);
}

// Calls a kernel as the driver does: from each argument's bytes, which here end in a word with their count.
struct Argument {
  alignas(8) char bytes[8];
  unsigned long size;
};

template <class T> T unpack(const Argument& argument) {
  if (argument.size != sizeof(T)) host_fail("an argument has the wrong size");
  return *reinterpret_cast<const T*>(argument.bytes);
}

template <class... Types> void call_kernel(void (*kernel)(Types...), const Argument* next) {
  // Braces evaluate from left to right.
  struct Call {
    Call(void (*kernel)(Types...), Types... values) { kernel(values...); }
  } call{kernel, unpack<Types>(*next++)...};
}
