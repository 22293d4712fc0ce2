// Copies rows of bytes by index: hidden states, tokens, or KV pages. The grid is (rows, layers).
// With no `target_rows`, the target is filled in order.
#include "common.cuh"

KERNEL copy_rows(u8* target, i64 target_stride, const int* target_rows, const u8* source, i64 source_stride,
                 const int* source_rows, int bytes, i64 rows_per_layer) {
  i64 first_row = blockIdx.y * rows_per_layer;
  target += (first_row + (target_rows ? target_rows[blockIdx.x] : blockIdx.x)) * target_stride;
  source += (first_row + source_rows[blockIdx.x]) * source_stride;
  if (((u64)target | (u64)source | bytes) % sizeof(Vector) == 0) {
    for (int v = threadIdx.x; v < bytes / (int)sizeof(Vector); v += THREADS)
      reinterpret_cast<Vector*>(target)[v] = reinterpret_cast<const Vector*>(source)[v];
  } else {
    for (int i = threadIdx.x; i < bytes; i += THREADS) target[i] = source[i];
  }
}
