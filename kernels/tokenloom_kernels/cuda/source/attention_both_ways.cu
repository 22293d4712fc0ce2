// Attention in both directions with no cache, on tensor cores. The grid is (blocks of TILE rows, heads).
//
// Each sequence is cut into tiles of queries, and a block takes the tiles that begin in its rows. A warp owns
// 16 queries of a tile. Steps of keys count from the sequence's start, so company changes no bit.
#include "attention_task.cuh"
#include "reduce.cuh"

// Zeros fill a head up to the 16 elements that the tensor cores take.
constexpr int VECTORS = HEAD_SIZE / 8, PADDED = (VECTORS + 1) / 2 * 2;

// The spare vector puts eight rows in different banks.
using Tile = Vector[TILE][PADDED + 1];
struct Shared {
  Tile queries, keys, values;
};

// Accumulator fragments: element i of [n] is at row own_row(i / 2), column 8n + own_column() + i % 2.
using Scores = float[TILE / 8][4];
using Outputs = float[PADDED][4];

DEVICE int own_row(int half) { return warp() * 16 + 8 * half + lane() / 4; }
DEVICE int own_column() { return lane() % 4 * 2; }

// Starts copying one head of `count` rows. The rest become zero, since a weight of zero doesn't hide a NaN.
DEVICE void fetch(Tile& tile, const Vector* head, i64 stride, int count) {
  NO_UNROLL for (int i = threadIdx.x; i < TILE * PADDED; i += THREADS) {
    int row = i / PADDED, v = i % PADDED;
    bool real = row < count && v < VECTORS;
    copy_async(&tile[row][v], real ? head + row * stride + v : head, real);
  }
  commit_copies();
}

DEVICE void score(Scores& scores, const Shared& shared) {
  UNROLL for (int k = 0; k < PADDED / 2; ++k) {
    u32 a[4], b[4];
    load_matrices(a, &shared.queries[warp() * 16 + lane() % 16][2 * k + lane() / 16]);
    UNROLL for (int n = 0; n < TILE / 16; ++n) {
      load_matrices(b, &shared.keys[16 * n + lane() / 16 * 8 + lane() % 8][2 * k + lane() / 8 % 2]);
      multiply_add(scores[2 * n], a, b[0], b[1]);
      multiply_add(scores[2 * n + 1], a, b[2], b[3]);
    }
  }
}

// Turns one row's scores for the keys from `first` to `end` into weights, and the others into zeros.
DEVICE void soften(Scores& scores, Outputs& outputs, Softmax& softmax, int half, int first, int end,
                   float scale) {
  auto at = [&](int i) -> float& { return scores[i / 2][2 * half + i % 2]; };
  float highest = -INFINITE;
  UNROLL for (int i = 0; i < TILE / 4; ++i) {
    int key = i / 2 * 8 + own_column() + i % 2;
    if (key < first || key >= end) at(i) = -INFINITE;
    highest = fmaxf(highest, at(i));
  }
  float peak = fmaxf(softmax.peak, warp_reduce<4>(highest, Max()) * scale);
  float base = baseline(peak), shrink = fast_exp2(softmax.peak - base);
  softmax = {peak, softmax.total * shrink};
  UNROLL for (int i = 0; i < TILE / 4; ++i) softmax.total += at(i) = fast_exp2(fmaf(at(i), scale, -base));
  UNROLL for (int i = 0; i < 2 * PADDED; ++i) outputs[i / 2][2 * half + i % 2] *= shrink;
}

DEVICE void weigh_values(Outputs& outputs, const Scores& weights, const Shared& shared) {
  UNROLL for (int k = 0; k < TILE / 16; ++k) {
    u32 a[4], b[4];
    UNROLL for (int i = 0; i < 4; ++i)
      a[i] = narrow_pair(weights[2 * k + i / 2][i % 2 * 2], weights[2 * k + i / 2][i % 2 * 2 + 1]);
    UNROLL for (int n = 0; n < PADDED / 2; ++n) {
      load_matrices_transposed(b, &shared.values[16 * k + lane() % 16][2 * n + lane() / 16]);
      multiply_add(outputs[2 * n], a, b[0], b[1]);
      multiply_add(outputs[2 * n + 1], a, b[2], b[3]);
    }
  }
}

// `count` for a padding row.
DEVICE int sequence_of(int row, const int* starts, int count) {
  int low = 0;
  for (int high = count; low < high;) {
    int middle = (low + high + 1) / 2;
    if (starts[middle] <= row) low = middle;
    else high = middle - 1;
  }
  return low;
}

// `scale` includes log2(e). `out` has the rows from `first_row` to `end_row`.
KERNEL attention_both_ways(Half* out, const Vector* qkv, i64 qkv_stride, const int* starts, int sequences,
                           int first_row, int end_row, int key_heads, int window, float scale) {
  Shared& shared = dynamic_shared<Shared>();
  int head = blockIdx.y, heads = gridDim.y, real_rows = starts[sequences];
  int top = first_row + blockIdx.x * TILE, bottom = min(top + TILE, end_row);
  const Vector* keys = qkv + (heads + head * key_heads / heads) * VECTORS;
  auto target = [&](int row) { return out + ((i64)(row - first_row) * heads + head) * HEAD_SIZE; };

  for (int i = max(top, real_rows) * VECTORS + threadIdx.x; i < bottom * VECTORS; i += THREADS)
    reinterpret_cast<Vector*>(target(i / VECTORS))[i % VECTORS] = {};

  for (int number = sequence_of(top, starts, sequences); starts[number] < min(bottom, real_rows); ++number) {
    int start = starts[number], stop = starts[number + 1], origin = max(start, first_row);
    int first = origin + divide_up(max(top - origin, 0), TILE) * TILE;
    int end = min(min(first + TILE, stop), end_row);
    if (first >= end) continue;
    int first_key = start + max(first + 1 - window - start, 0) / TILE * TILE;
    int end_key = min(stop, end - 1 + window);
    // Every warp finished with the last tile's queries and keys before its last barrier.
    fetch(shared.queries, qkv + first * qkv_stride + head * VECTORS, qkv_stride, end - first);
    fetch(shared.keys, keys + first_key * qkv_stride, qkv_stride, stop - first_key);

    Outputs outputs = {};
    Softmax softmaxes[2] = {{-INFINITE, 0.0f}, {-INFINITE, 0.0f}};
    NO_UNROLL for (int key = first_key; key < end_key; key += TILE) {
      wait_copies<0>();
      // The keys are whole, and every warp has finished with the last values.
      __syncthreads();
      fetch(shared.values, keys + key * qkv_stride + key_heads * VECTORS, qkv_stride, stop - key);
      Scores scores = {};
      score(scores, shared);

      wait_copies<0>();
      // The values are whole, and every warp has finished with the keys.
      __syncthreads();
      if (key + TILE < end_key)
        fetch(shared.keys, keys + (key + TILE) * qkv_stride, qkv_stride, stop - key - TILE);
      UNROLL for (int half = 0; half < 2; ++half) {
        int own = first + own_row(half) - key;
        int seen_end = min(own + window, stop - key);
        soften(scores, outputs, softmaxes[half], half, own + 1 - window, seen_end, scale);
      }
      weigh_values(outputs, scores, shared);
    }

    UNROLL for (int half = 0; half < 2; ++half) {
      float factor = __fdividef(1.0f, warp_reduce<4>(softmaxes[half].total, Sum()));
      if (first + own_row(half) >= end) continue;
      UNROLL for (int n = 0; n < VECTORS; ++n)
        *reinterpret_cast<u32*>(target(first + own_row(half)) + 8 * n + own_column()) =
            narrow_pair(outputs[n][2 * half] * factor, outputs[n][2 * half + 1] * factor);
    }
  }
}
