// Rows of a weight matrix, scaled. A block takes a row. BITS is 16 for Halves.
#include "quantized.cuh"

KERNEL embed(Vector* out, const u8* codes, const u8* heads, const int* ids, int vectors, float scale) {
  i64 id = ids[blockIdx.x];
  out += (i64)blockIdx.x * vectors;
  for (int v = threadIdx.x; v < vectors; v += THREADS) {
    float values[8];
#if BITS == 16
    widen(values, reinterpret_cast<const Vector*>(codes)[id * vectors + v]);
    UNROLL for (int i = 0; i < 8; ++i) values[i] *= scale;
    out[v] = narrow(values);
#else
    // A lane's share of a brick is one pair of each of four vectors.
    int inputs = 8 * vectors, brick = v / 4;
    Codes own = codes_of(codes + id / 8 * inputs * BITS, inputs, brick, id % 8 * 4 + v % 4);
    const u8* head = heads + id / 8 * head_vectors(inputs) * sizeof(Vector);
    head += (32 * brick / BLOCK * 8 + id % 8) * HEAD_BYTES;
    widen(values, {values_of(own, 0), values_of(own, 1), values_of(own, 2), values_of(own, 3)});
    UNROLL for (int i = 0; i < 8; ++i) {
      Scale group = scale_of(head, (32 * brick % BLOCK + i / 2 * 8) / GROUP);
      values[i] *= group.scale * scale;
      if (HAS_MINIMUM) values[i] -= group.minimum * scale;
    }
    Vector pairs = narrow(values);
    UNROLL for (int i = 0; i < 4; ++i) out[4 * brick + i].pairs[v % 4] = pairs.pairs[i];
#endif
  }
}
