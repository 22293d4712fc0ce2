// Each head's inputs times its own matrix, on tensor cores. The grid is (row tiles, heads * column tiles).
//
// A lane loads whole vectors straight into its operands. That shuffles the inputs, but on both sides alike.
// Each element has one accumulator, so its bits don't depend on the other rows.
#include "common.cuh"

constexpr int DOWN = TILE_ROWS / 16, ACROSS = TILE_COLUMNS / (THREADS / WARP) / 8;

// `weights` is [heads][outputs][vectors].
KERNEL multiply_heads(Half* out, i64 out_stride, const Vector* x, i64 x_stride, int head_spacing,
                      const Vector* weights, int rows, int outputs, int vectors) {
  int tiles = divide_up(outputs, TILE_COLUMNS), head = blockIdx.y / tiles;
  int first_row = blockIdx.x * TILE_ROWS + lane() / 4;
  int first_column = blockIdx.y % tiles * TILE_COLUMNS + warp() * ACROSS * 8;
  x += head * head_spacing, weights += (i64)head * outputs * vectors;

  float sums[DOWN][ACROSS][4] = {};
  for (int first = 0; first < vectors; first += 4) {
    int v = first + lane() % 4;
    Vector a[2 * DOWN] = {}, b[ACROSS] = {};
    UNROLL for (int m = 0; m < 2 * DOWN; ++m)
      if (v < vectors && first_row + 8 * m < rows) a[m] = x[(first_row + 8 * m) * x_stride + v];
    UNROLL for (int n = 0; n < ACROSS; ++n) {
      int column = first_column + 8 * n + lane() / 4;
      if (v < vectors && column < outputs) b[n] = weights[column * vectors + v];
    }
    UNROLL for (int pair = 0; pair < 4; pair += 2)
      UNROLL for (int m = 0; m < DOWN; ++m) {
        const Vector &top = a[2 * m], &bottom = a[2 * m + 1];
        u32 left[4] = {top.pairs[pair], bottom.pairs[pair], top.pairs[pair + 1], bottom.pairs[pair + 1]};
        UNROLL for (int n = 0; n < ACROSS; ++n)
          multiply_add(sums[m][n], left, b[n].pairs[pair], b[n].pairs[pair + 1]);
      }
  }

  UNROLL for (int m = 0; m < DOWN; ++m)
    UNROLL for (int n = 0; n < ACROSS; ++n)
      UNROLL for (int i = 0; i < 4; ++i) {
        int row = first_row + 16 * m + i / 2 * 8, column = first_column + 8 * n + lane() % 4 * 2 + i % 2;
        if (row < rows && column < outputs)
          out[row * out_stride + head * outputs + column] = narrow(sums[m][n][i]);
      }
}
