// A quantized matrix as Halves, for cuBLAS. The grid is (bands, runs of RUN bricks).
#include "quantized.cuh"

KERNEL widen_weights(Vector* out, const u8* codes, const u8* heads, int outputs, int inputs) {
  // Through shared memory, so that a warp writes consecutive vectors.
  auto& tile = static_shared<Vector[8][4 * RUN + 1]>();
  i64 band = blockIdx.x;
  int first = blockIdx.y * RUN, bricks = min(RUN, inputs / 32 - first);
  codes += band * inputs * BITS, heads += band * head_vectors(inputs) * 16;
  for (int k = warp(); k < bricks; k += THREADS / WARP) {
    u32 pairs[4], input = 32 * (first + k);
    const u8* head = heads + (input / BLOCK * 8 + lane() / 4) * HEAD_BYTES;
    Scale groups[] = {scale_of(head, input % BLOCK / GROUP), scale_of(head, (input % BLOCK + 16) / GROUP)};
    dequantize(pairs, codes_of(codes, inputs, first + k, lane()), groups);
    UNROLL for (int i = 0; i < 4; ++i) tile[lane() / 4][4 * k + i].pairs[lane() % 4] = pairs[i];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 8 * 4 * RUN; i += THREADS) {
    int row = i / (4 * RUN), v = i % (4 * RUN);
    if (8 * band + row < outputs && v < 4 * bricks)
      out[(8 * band + row) * (inputs / 8) + 4 * first + v] = tile[row][v];
  }
}
