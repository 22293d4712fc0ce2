// A product for up to eight rows, with the residual addition and norm before it and the activation after it.
//
// Reading the weights is all that should take time. So a block keeps its rows of x in shared memory, and
// streams pairs of bands past them, as the tensor cores' larger operand. Each warp takes a share of the
// inputs. The grid is (blocks that share the pairs of bands, row tiles).
#define BANDS 2
#include "activation.cuh"
#include "linear_stage.cuh"
#include "reduce.cuh"

// RUN is a warp's share of a stage's inputs.
constexpr int WARPS = THREADS / WARP, RUN = DEPTH / WARPS;

struct Memory {
  Vector x[X_VECTORS];
  StagedBand stages[STAGES][BANDS];
  Floats sums[WARPS][WARP];
  Exchange exchange;
  int earlier_blocks;
};

// `x` is the lane's address for loading the run's first 32 inputs.
DEVICE void accumulate(float (&sums)[4], const StagedBand (&bands)[BANDS], const Vector* x) {
#if BITS < 16
  RunScales<BANDS, RUN> scales(bands, warp() * RUN, warp() * RUN);
#endif
  UNROLL for (int k = 0; k < RUN / 32; ++k) {
    int brick = warp() * (RUN / 32) + k;
    u32 b[4], weights[BANDS][4];
    load_matrices(b, x + 4 * k);
    UNROLL for (int n = 0; n < BANDS; ++n) {
#if BITS == 16
      load_matrices(weights[n], &bands[n].rows[lane() % 8][4 * brick + lane() / 8]);
#else
      Codes codes = codes_of(bands[n].bricks[brick], lane());
      UNROLL for (int i = 0; i < 4; ++i) weights[n][i] = values_of(codes, i);
#endif
    }
    auto multiply = [&](float (&c)[4], int i) {
      multiply_add(c, {weights[0][i], weights[1][i], weights[0][i + 1], weights[1][i + 1]}, b[i], b[i + 1]);
    };
#if BITS == 16
    multiply(sums, 0), multiply(sums, 2);
#else
    // The codes' values are multiplied as they are, and a group's scale is applied to their sum.
    constexpr int GROUP_PAIRS = GROUP < 32 ? 2 : 4;
    UNROLL for (int pair = 0; pair < 4; pair += GROUP_PAIRS) {
      constexpr u32 ONES = twice(BF16 ? 0x3f80 : 0x3c00);
      float products[4] = {}, totals[4] = {};
      UNROLL for (int i = pair; i < pair + GROUP_PAIRS; i += 2) {
        multiply(products, i);
        if (HAS_MINIMUM) multiply_add(totals, {ONES, ONES, ONES, ONES}, b[i], b[i + 1]);
      }
      UNROLL for (int i = 0; i < 4; ++i) {
        Scale own = *scales.from(i / 2, 32 * k + 8 * pair);
        sums[i] = fmaf(products[i], own.scale, sums[i]);
        if (HAS_MINIMUM) sums[i] = fmaf(totals[i], -own.minimum, sums[i]);
      }
    }
#endif
  }
}

DEVICE Vector sum_of(Vector residual, Vector update, float scale) {
  float x[8], added[8];
  widen(x, residual), widen(added, update);
  UNROLL for (int i = 0; i < 8; ++i) x[i] += added[i] * scale;
  return narrow(x);
}

// In place. A thread touches only the vectors that it wrote.
DEVICE void normalize(Vector* row, int vectors, const Floats* scale, const Floats* shift, float epsilon,
                      int centered, Exchange& exchange) {
  float x[8];
  auto average = [&](auto term) {
    float sum = 0;
    NO_UNROLL for (int v = threadIdx.x; v < vectors; v += THREADS) {
      widen(x, row[v]);
      UNROLL for (int i = 0; i < 8; ++i) sum += term(x[i]);
    }
    return block_reduce(sum, Sum(), exchange) / (8 * vectors);
  };
  float mean = centered ? average([](float value) { return value; }) : 0.0f;
  float factor = rsqrtf(average([&](float value) { return (value - mean) * (value - mean); }) + epsilon);
  for (int v = threadIdx.x; v < vectors; v += THREADS) {
    widen(x, row[v]);
    UNROLL for (int half = 0; half < 2; ++half) {
      Floats scales = scale[2 * v + half], shifts = shift ? shift[2 * v + half] : Floats{};
      UNROLL for (int i = 0; i < 4; ++i)
        x[4 * half + i] = fmaf((x[4 * half + i] - mean) * factor, scales.at[i], shifts.at[i]);
    }
    row[v] = narrow(x);
  }
}

// The arguments up to `groups` are those of `linear.cu`. With `scale`, the product is with the norm of
// x + add * add_scale. That sum then goes to `residual`, which is x, and the norm to `normed`, if given.
// `arrivals` is 0 before and after. If `gated`, the result has half as many columns as there are outputs.
KERNEL linear_few(Half* out, i64 out_stride, float* float_out, i64 float_out_stride, const Vector* x,
                  i64 x_stride, const u8* codes, const u8* heads, const Half* bias, int rows, int outputs,
                  int inputs, const int* starts, const int* matrices, const int* sources, int groups,
                  int tile_rows, Vector* residual, i64 residual_stride, const Vector* add, i64 add_stride,
                  Vector* normed, int* arrivals, const Floats* scale, const Floats* shift, float epsilon,
                  int centered, float add_scale, int activates, int gated, int gelu, int sigmoid,
                  int exact_gelu) {
  Memory& memory = dynamic_shared<Memory>();
  RowTile tile = row_tile(blockIdx.y, tile_rows, rows, outputs, starts, matrices, groups);
  if (tile.count <= 0) return;
  // A pair is two neighbouring bands or, if `gated`, a band of gates and the band that they multiply.
  int columns = gated ? outputs / 2 : outputs, pair_columns = gated ? 8 : 16;
  int second_band = gated ? columns : 8;
  int first_column = blockIdx.x * pair_columns, stride = gridDim.x * pair_columns;
  int steps = divide_up(inputs, DEPTH);

  // The copies run STAGES - 1 steps ahead, and on into the block's next pair.
  auto reader_at = [&](int column) {
    int first = column + BandReader::band() * second_band;
    return BandReader(codes, heads, tile.first_output + first, outputs - first, inputs);
  };
  BandReader reader = reader_at(first_column);
  int fetched_column = first_column, fetched_step = 0;
  auto fetch = [&](int stage) {
    if (fetched_column < columns) {
      reader.fetch(memory.stages[stage], fetched_step, inputs);
      if (++fetched_step == steps) fetched_step = 0, reader = reader_at(fetched_column += stride);
    }
    commit_copies();
  };
  NO_UNROLL for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage);

  // Zeros fill a row's last run, and a spare vector puts the rows in different banks.
  int vectors = inputs / 8, pitch = divide_up(inputs, RUN) * (RUN / 8) + 1;
  for (int row = 0; row < tile.count; ++row) {
    i64 source = sources ? sources[tile.first + row] : tile.first + row;
    for (int v = threadIdx.x; v < pitch - 1; v += THREADS) {
      Vector value = {};
      if (v < vectors) value = x[source * x_stride + v];
      if (v < vectors && add) value = sum_of(value, add[source * add_stride + v], add_scale);
      memory.x[row * pitch + v] = value;
    }
  }
  NO_UNROLL for (int row = 0; scale && row < tile.count; ++row)
    normalize(memory.x + row * pitch, vectors, scale, shift, epsilon, centered, memory.exchange);
  // Every block reads the residual, so only the last to have done so may write it.
  int earlier_blocks = 0;
  if (residual && threadIdx.x == 0) __threadfence(), earlier_blocks = atomicAdd(arrivals, 1);

  const Vector* own_x = memory.x + min(lane() % 8, tile.count - 1) * pitch + warp() * (RUN / 8) + lane() / 8;
  int stage = 0, last_stage = STAGES - 1;
  NO_UNROLL for (int column = first_column; column < columns; column += stride) {
    Floats sums = {};
    NO_UNROLL for (int step = 0; step < steps; ++step) {
      wait_copies<STAGES - 2>();
      // This step's stage is whole, and every warp has left the last one, which is refilled next.
      __syncthreads();
      fetch(last_stage);
      if (step * DEPTH + warp() * RUN < inputs)
        accumulate(sums.at, memory.stages[stage], own_x + step * VECTORS);
      last_stage = stage, stage = stage == STAGES - 1 ? 0 : stage + 1;
    }
    memory.sums[warp()][lane()] = sums;
    __syncthreads();
    if (warp()) continue;

    // Lane 4g + t has output g of each band, for rows 2t and 2t + 1.
    UNROLL for (int other = 1; other < WARPS; ++other)
      UNROLL for (int i = 0; i < 4; ++i) sums.at[i] += memory.sums[other][lane()].at[i];
    auto output = [&](int i) { return column + i / 2 * second_band + lane() / 4; };
    UNROLL for (int i = 0; i < 4; ++i)
      if (bias && output(i) < outputs) sums.at[i] += widen(bias[tile.first_output + output(i)]);
    UNROLL for (int i = 0; i < 4; ++i) {
      int row = lane() % 4 * 2 + i % 2;
      if (row >= tile.count || output(i) >= columns) continue;
      float value = sums.at[i];
      if (activates)
        value = activated(value, gelu, sigmoid, exact_gelu) * (gated ? sums.at[i % 2 + 2] : 1.0f);
      if (out) out[(tile.first + row) * out_stride + output(i)] = narrow(value);
      else float_out[(tile.first + row) * float_out_stride + output(i)] = value;
    }
  }

  for (int row = 0; normed && blockIdx.x == 0 && row < rows; ++row)
    for (int v = threadIdx.x; v < vectors; v += THREADS)
      normed[row * vectors + v] = memory.x[row * pitch + v];
  if (!residual) return;
  if (threadIdx.x == 0) __threadfence(), memory.earlier_blocks = earlier_blocks;
  __syncthreads();
  if (memory.earlier_blocks < gridDim.x - 1) return;
  if (threadIdx.x == 0) *arrivals = 0;
  for (int row = 0; row < rows; ++row)
    for (int v = threadIdx.x; v < vectors; v += THREADS) {
      Vector& own = residual[row * residual_stride + v];
      own = sum_of(own, add[row * add_stride + v], add_scale);
    }
}
