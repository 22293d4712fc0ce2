// Rows of a weight matrix, scaled. A block takes a row. BITS is 16 for Halves.
#include "quantized.cuh"

KERNEL embed(Vector* out, const u8* table, const int* ids, int vectors, float scale) {
  i64 id = ids[blockIdx.x];
  out += (i64)blockIdx.x * vectors;
  for (int v = threadIdx.x; v < vectors; v += THREADS) {
#if BITS == 16
    float values[8];
    widen(values, reinterpret_cast<const Vector*>(table)[id * vectors + v]);
    UNROLL for (int i = 0; i < 8; ++i) values[i] *= scale;
    out[v] = narrow(values);
#else
    // A lane's share of a brick is one pair of each of four vectors.
    u32 pairs[4];
    auto bricks = reinterpret_cast<const Brick*>(table + id / 8 * band_vectors(8 * vectors) * sizeof(Vector));
    const u8* heads = reinterpret_cast<const u8*>(bricks + vectors / 4) + 8 * v / BLOCK * 8 * HEAD_BYTES;
    dequantize(pairs, bricks[v / 4], heads, v / 4 * 32, id % 8 * 4 + v % 4, scale);
    UNROLL for (int i = 0; i < 4; ++i) out[v / 4 * 4 + i].pairs[v % 4] = pairs[i];
#endif
  }
}
