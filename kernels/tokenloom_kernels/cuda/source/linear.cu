// out = x weights^T + bias on tensor cores, for Halves (BITS 16) or quantized weights.
//
// Each element has one accumulator, which takes the inputs in order, 16 at a time. So its bits don't
// depend on the tile's shape or on the other rows. The grid is (row tiles, column tiles).
#include "quantized.cuh"

constexpr int WARPS_ACROSS = THREADS / WARP / WARPS_DOWN;
constexpr int WARP_ROWS = TILE_ROWS / WARPS_DOWN, WARP_COLUMNS = TILE_COLUMNS / WARPS_ACROSS;
constexpr int VECTORS = DEPTH / 8;
// A band is what lies together in memory: one output's Halves, or eight outputs' bricks and heads.
#if BITS == 16
constexpr int BAND = 1, BRICK_VECTORS = 4;
#else
constexpr int BAND = 8, HEAD_STEP = (DEPTH > BLOCK ? DEPTH / BLOCK : 1) * HEAD_BYTES / 2;
#endif

// DEPTH inputs of a tile. The spare vector puts eight rows in different banks.
struct Stage {
  Vector x[TILE_ROWS][VECTORS + 1];
#if BITS == 16
  Vector weights[TILE_COLUMNS][VECTORS + 1];
#else
  Vector weights[TILE_COLUMNS / 8][DEPTH / 32 * BRICK_VECTORS];
  // Those of every block that the inputs lie in.
  Vector heads[TILE_COLUMNS / 8][HEAD_STEP];
#endif
};

// Starts copying WIDTH vectors of each row, from `first` on. What lies outside the matrix becomes zero.
template <int WIDTH, int ROWS, int PITCH>
DEVICE void fetch(Vector (&tile)[ROWS][PITCH], const Vector* matrix, i64 stride, int rows, int width,
                  int first) {
  // A thread keeps its column, so that its addresses differ by constants.
  constexpr int ACROSS = THREADS / ROWS >= 8 ? THREADS / ROWS : WIDTH < 8 ? WIDTH : 8;
  int own_row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS;
  const Vector* source = matrix + own_row * stride + first + column;
  UNROLL for (int row = 0; row < ROWS; row += THREADS / ACROSS)
    UNROLL for (int v = 0; v < WIDTH; v += ACROSS)
      if (v + ACROSS <= WIDTH || v + column < WIDTH)
        copy_async(&tile[own_row + row][column + v], source + row * stride + v,
                   row < rows - own_row && v < width - first - column);
}

DEVICE void accumulate(float (&sums)[WARP_ROWS / 16][WARP_COLUMNS / 8][4], const Stage& stage,
                       int row, int column, int first) {
  UNROLL for (int k = 0; k < DEPTH / 32; ++k) {
    u32 a[WARP_ROWS / 16][2][4], b[4];
    UNROLL for (int m = 0; m < WARP_ROWS / 16; ++m)
      UNROLL for (int half = 0; half < 2; ++half)
        load_matrices(a[m][half], &stage.x[row + 16 * m + lane() % 16][4 * k + 2 * half + lane() / 16]);
    UNROLL for (int n = 0; n < WARP_COLUMNS / 8; ++n) {
#if BITS == 16
      load_matrices(b, &stage.weights[column + 8 * n + lane() % 8][4 * k + lane() / 8]);
#else
      const Brick& brick = reinterpret_cast<const Brick*>(stage.weights[column / 8 + n])[k];
      const u8* heads = reinterpret_cast<const u8*>(stage.heads[column / 8 + n]);
      dequantize(b, brick, heads + 32 * k / BLOCK * 8 * HEAD_BYTES, first + 32 * k, lane());
#endif
      UNROLL for (int half = 0; half < 2; ++half)
        UNROLL for (int m = 0; m < WARP_ROWS / 16; ++m)
          multiply_add(sums[m][n], a[m][half], b[2 * half], b[2 * half + 1]);
    }
  }
}

// Group g's row tiles are numbered from starts[g] / TILE_ROWS + g, which leaves room for all of them.
DEVICE int group_of(int tile, const int* starts, int groups) {
  int low = 0, high = groups - 1;
  while (low < high) {
    int middle = (low + high + 1) / 2;
    if (starts[middle] / TILE_ROWS + middle <= tile) low = middle;
    else high = middle - 1;
  }
  return low;
}

// One of `out` and `float_out` is null. With `groups`, as in experts.py, `outputs` counts one matrix's.
KERNEL linear(Half* out, i64 out_stride, float* float_out, i64 float_out_stride, const Vector* x,
              i64 x_stride, const u8* weights, const Half* bias, int rows, int outputs, int inputs,
              const int* starts, const int* matrices, int groups) {
  Stage(&stages)[STAGES] = dynamic_shared<Stage[STAGES]>();
  int first_row = blockIdx.x * TILE_ROWS, first_column = blockIdx.y * TILE_COLUMNS;
  // Where the matrix starts in a stack.
  int base = 0;
  if (groups) {
    int group = group_of(blockIdx.x, starts, groups);
    first_row += starts[group] % TILE_ROWS - group * TILE_ROWS;
    rows = starts[group + 1], base = matrices[group] * outputs;
    if (first_row >= rows) return;
    if (bias) bias += base;
  }
  int warp_row = warp() / WARPS_ACROSS * WARP_ROWS, warp_column = warp() % WARPS_ACROSS * WARP_COLUMNS;

  constexpr int BAND_STEP = DEPTH / 32 * BRICK_VECTORS;
  int band_size = band_vectors(inputs), code_vectors = BITS == 16 ? band_size : inputs / 32 * BRICK_VECTORS;
  const Vector* bands = reinterpret_cast<const Vector*>(weights);
  bands += (i64)((base + first_column) / BAND) * band_size;
  int band_count = divide_up(outputs - first_column, BAND), steps = divide_up(inputs, DEPTH);
  x += first_row * x_stride;

  auto fetch_step = [&](int step) {
    if (step < steps) {
      Stage& stage = stages[step % STAGES];
      fetch<VECTORS>(stage.x, x, x_stride, rows - first_row, inputs / 8, step * VECTORS);
      fetch<BAND_STEP>(stage.weights, bands, band_size, band_count, code_vectors, step * BAND_STEP);
#if BITS < 16
      int first_head = step * DEPTH / BLOCK * HEAD_BYTES / 2;
      fetch<HEAD_STEP>(stage.heads, bands + code_vectors, band_size, band_count, head_vectors(inputs),
                       first_head);
#endif
    }
    // An empty group too, so that the wait below counts the same to the end.
    commit_copies();
  };

  float sums[WARP_ROWS / 16][WARP_COLUMNS / 8][4] = {};
  NO_UNROLL for (int step = 0; step < STAGES - 1; ++step) fetch_step(step);
  NO_UNROLL for (int step = 0; step < steps; ++step) {
    wait_copies<STAGES - 2>();
    // This step's stage is whole, and every warp has left the last one, which is refilled next.
    __syncthreads();
    fetch_step(step + STAGES - 1);
    accumulate(sums, stages[step % STAGES], warp_row, warp_column, step * DEPTH);
  }

  // Through shared memory, so that a warp writes consecutive elements.
  auto& tile = reinterpret_cast<float(&)[TILE_ROWS][TILE_COLUMNS + 8]>(stages);
  static_assert(sizeof(tile) <= sizeof(stages), "the result must fit where the stages were");
  int own_row = warp_row + lane() / 4, own_column = warp_column + lane() % 4 * 2;
  __syncthreads();
  UNROLL for (int m = 0; m < WARP_ROWS / 16; ++m)
    UNROLL for (int n = 0; n < WARP_COLUMNS / 8; ++n)
      UNROLL for (int i = 0; i < 4; ++i)
        tile[own_row + 16 * m + i / 2 * 8][own_column + 8 * n + i % 2] = sums[m][n][i];
  __syncthreads();
  int column = first_column + threadIdx.x % TILE_COLUMNS;
  if (column >= outputs) return;
  float added = bias ? widen(bias[column]) : 0.0f;
  int real_rows = min(TILE_ROWS, rows - first_row);
  for (int row = threadIdx.x / TILE_COLUMNS; row < real_rows; row += THREADS / TILE_COLUMNS) {
    float value = tile[row][threadIdx.x % TILE_COLUMNS] + added;
    if (out) out[(first_row + row) * out_stride + column] = narrow(value);
    else float_out[(first_row + row) * float_out_stride + column] = value;
  }
}
