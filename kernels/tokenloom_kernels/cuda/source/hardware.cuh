// Every instruction that plain C++ can't express. The tests swap this file for a host version.
// "Half" is bfloat16 when BF16 is 1, and float16 when it is 0.

#define DEVICE __device__ __forceinline__
#if BF16
#define HALF_TYPE "bf16"
#else
#define HALF_TYPE "f16"
#endif

DEVICE float widen_float16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds to the nearest Half. `low` goes to the lower address.
DEVICE unsigned narrow_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn." HALF_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// a * b + c for two pairs of Halves, rounded once. Subnormals are kept.
DEVICE unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  unsigned pair;
  asm("fma.rn." HALF_TYPE "x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// (word & mask) | bits. With two constants, the compiler would make two instructions of it.
DEVICE unsigned mask_and_set(unsigned word, unsigned mask, unsigned bits) {
  unsigned result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// The word that lane `source` passed. This and the matrix instructions need all 32 lanes.
DEVICE unsigned shuffle_word(unsigned word, int source) { return __shfl_sync(0xffffffffu, word, source); }

// A kernel uses one of these two, with one type.
template <class T> DEVICE T& static_shared() {
  __shared__ T memory;
  return memory;
}

template <class T> DEVICE T& dynamic_shared() {
  static_assert(sizeof(T) <= SHARED_BYTES, "the launch asks for too little shared memory");
  extern __shared__ __align__(128) unsigned char bytes[];
  return *reinterpret_cast<T*>(bytes);
}

DEVICE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Starts copying 16 aligned bytes to shared memory. Unless `enabled`, it reads nothing and writes zeros.
DEVICE void copy_async(void* target, const void* source, bool enabled) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(target)), "l"(__cvta_generic_to_global(source)), "r"(enabled ? 16 : 0)
               : "memory");
}

// Closes a group of this thread's copies.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's PENDING latest groups. Other threads see the data after a barrier.
template <int PENDING> DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four 8x8 matrices of Halves from shared memory. Lane 8i + r points to row r of matrix i.
// Lane 4g + t gets elements (g, 2t) and (g, 2t + 1) of each.
DEVICE void load_matrices(unsigned (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, but lane 4g + t gets elements (2t, g) and (2t + 1, g).
DEVICE void load_matrices_transposed(unsigned (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// c[16 x 8] += a[16 x 16] b[16 x 8]. Lane 4g + t holds pairs, which start at:
//   a: (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8), and run along a row;
//   b: (2t, g), (2t + 8, g), and run down a column;
//   c: (g, 2t), (g + 8, 2t), and run along a row.
DEVICE void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF_TYPE "." HALF_TYPE ".f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
