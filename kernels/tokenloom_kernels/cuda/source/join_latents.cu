// Puts each head's rotary part before its latent part. The grid is (rows, query heads and then the key).
#include "common.cuh"

KERNEL join_latents(Half* out, const Half* turning, i64 turning_stride, int head_spacing,
                    const Half* absorbed, i64 absorbed_stride, const Half* key, i64 key_stride,
                    const Half* latent, i64 latent_stride, int width, int rank, int interleaved) {
  i64 row = blockIdx.x;
  int head = blockIdx.y;
  bool is_key = head == gridDim.y - 1;
  const Half* first = is_key ? key + row * key_stride : turning + row * turning_stride + head * head_spacing;
  const Half* rest = is_key ? latent + row * latent_stride : absorbed + row * absorbed_stride + head * rank;
  out += (row * gridDim.y + head) * (width + rank);
  for (int i = threadIdx.x; i < width; i += THREADS)
    out[interleaved ? i / 2 + i % 2 * (width / 2) : i] = first[i];
  for (int i = threadIdx.x; i < rank; i += THREADS) out[width + i] = rest[i];
}
