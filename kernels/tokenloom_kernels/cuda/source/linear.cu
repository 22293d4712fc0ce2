// out = x weights^T + bias on tensor cores, for Halves (BITS 16) or quantized weights.
//
// Each element has one accumulator, which takes the inputs in order, 16 at a time. So with one part, its bits
// don't depend on the tile's shape or on the other rows. The grid is (row tiles * parts, column tiles).
#define BANDS (TILE_COLUMNS / 8)
#include "linear_stage.cuh"

constexpr int WARPS_ACROSS = THREADS / WARP / WARPS_DOWN;
constexpr int WARP_ROWS = TILE_ROWS / WARPS_DOWN, WARP_BANDS = BANDS / WARPS_ACROSS;
// The rows of x that the block copies with one instruction.
constexpr int COPIED_ROWS = THREADS / VECTORS;

struct Stage {
  Vector x[TILE_ROWS][VECTORS + 1];
  StagedBand bands[BANDS];
};

union Memory {
  Stage stages[STAGES];
  float result[TILE_ROWS][TILE_COLUMNS + 8];
};

DEVICE void accumulate(float (&sums)[WARP_ROWS / 16][WARP_BANDS][4], const Stage& stage, int row, int band,
                       u32 first) {
#if BITS < 16
  RunScales<WARP_BANDS, DEPTH> scales(stage.bands + band, first, 0);
#endif
  UNROLL for (int k = 0; k < DEPTH / 32; ++k) {
    u32 a[4], b[WARP_BANDS][4];
    UNROLL for (int n = 0; n < WARP_BANDS; ++n) {
      const StagedBand& own = stage.bands[band + n];
#if BITS == 16
      load_matrices(b[n], &own.rows[lane() % 8][4 * k + lane() / 8]);
#else
      dequantize(b[n], codes_of(own.bricks[k], lane()), scales.from(n, 32 * k));
#endif
    }
    UNROLL for (int half = 0; half < 2; ++half)
      UNROLL for (int m = 0; m < WARP_ROWS / 16; ++m) {
        load_matrices(a, &stage.x[row + 16 * m + lane() % 16][4 * k + 2 * half + lane() / 16]);
        UNROLL for (int n = 0; n < WARP_BANDS; ++n)
          multiply_add(sums[m][n], a, b[n][2 * half], b[n][2 * half + 1]);
      }
  }
}

// One of `out` and `float_out` is null. With `groups`, as in experts.py, `outputs` counts one matrix's.
// Each of the `parts` takes a share of the inputs, and writes `rows` rows of its own.
KERNEL linear(Half* out, i64 out_stride, float* float_out, i64 float_out_stride, const Vector* x,
              i64 x_stride, const u8* codes, const u8* heads, const Half* bias, int rows, int outputs,
              int inputs, const int* starts, const int* matrices, const int* sources, int groups, int parts) {
  Memory& memory = dynamic_shared<Memory>();
  RowTile tile = row_tile(blockIdx.x / parts, TILE_ROWS, rows, outputs, starts, matrices, groups);
  if (tile.count <= 0) return;
  int part = blockIdx.x % parts, steps = divide_up(inputs, DEPTH);
  int first_step = part * steps / parts, end_step = (part + 1) * steps / parts;
  int first_column = blockIdx.y * TILE_COLUMNS, band_start = first_column + 8 * BandReader::band();
  BandReader reader(codes, heads, tile.first_output + band_start, outputs - band_start, inputs);

  // A thread keeps its column of x. Rows past the tile's end have no offset.
  int copied_row = threadIdx.x / VECTORS, copied_column = threadIdx.x % VECTORS;
  int offsets[TILE_ROWS / COPIED_ROWS];
  UNROLL for (int i = 0; i < TILE_ROWS / COPIED_ROWS; ++i) {
    int row = copied_row + i * COPIED_ROWS;
    offsets[i] = row >= tile.count ? -1 : (sources ? sources[tile.first + row] : tile.first + row) * x_stride;
  }
  auto fetch = [&](u32 step) {
    if (step < end_step) {
      Stage& stage = memory.stages[step % STAGES];
      int column = step * VECTORS + copied_column;
      UNROLL for (int i = 0; i < TILE_ROWS / COPIED_ROWS; ++i)
        copy_async(&stage.x[copied_row + i * COPIED_ROWS][copied_column], x + column + offsets[i],
                   offsets[i] >= 0 && column < inputs / 8);
      reader.fetch(stage.bands, step, inputs);
    }
    // An empty group too, so that the wait below counts the same to the end.
    commit_copies();
  };

  int warp_row = warp() / WARPS_ACROSS * WARP_ROWS, warp_band = warp() % WARPS_ACROSS * WARP_BANDS;
  float sums[WARP_ROWS / 16][WARP_BANDS][4] = {};
  NO_UNROLL for (int ahead = 0; ahead < STAGES - 1; ++ahead) fetch(first_step + ahead);
  NO_UNROLL for (u32 step = first_step; step < end_step; ++step) {
    wait_copies<STAGES - 2>();
    // This step's stage is whole, and every warp has left the last one, which is refilled next.
    __syncthreads();
    fetch(step + STAGES - 1);
    accumulate(sums, memory.stages[step % STAGES], warp_row, warp_band, step * DEPTH);
  }

  // Through shared memory, so that a warp writes consecutive elements.
  int own_row = warp_row + lane() / 4, own_column = 8 * warp_band + lane() % 4 * 2;
  __syncthreads();
  UNROLL for (int m = 0; m < WARP_ROWS / 16; ++m)
    UNROLL for (int n = 0; n < WARP_BANDS; ++n)
      UNROLL for (int i = 0; i < 4; ++i)
        memory.result[own_row + 16 * m + i / 2 * 8][own_column + 8 * n + i % 2] = sums[m][n][i];
  __syncthreads();
  int column = first_column + threadIdx.x % TILE_COLUMNS, first_row = part * rows + tile.first;
  if (column >= outputs) return;
  float added = bias ? widen(bias[tile.first_output + column]) : 0.0f;
  for (int row = threadIdx.x / TILE_COLUMNS; row < tile.count; row += THREADS / TILE_COLUMNS) {
    float value = memory.result[row][threadIdx.x % TILE_COLUMNS] + added;
    if (out) out[(first_row + row) * out_stride + column] = narrow(value);
    else float_out[(first_row + row) * float_out_stride + column] = value;
  }
}
