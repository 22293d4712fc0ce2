// The delta rule's recurrence, token by token, so that prefill and decoding are the same arithmetic.
// A head's state is [value size][key size], and stays in registers for a whole pass: each team of 8 lanes holds
// two of its columns. The grid is (shares of the passes, value heads times runs of columns).
#include "recurrence.cuh"

constexpr int TEAM = 8, COLUMNS = 2, BLOCK_COLUMNS = THREADS / TEAM * COLUMNS;
// A lane's share of a column, in groups of four floats.
constexpr int GROUPS = (KEY_SIZE / 4 + TEAM - 1) / TEAM;

struct Inputs {
  Floats query[GROUPS], key[GROUPS], factors;
  float value[COLUMNS];
  int target;
};

DEVICE bool holds(int group) { return KEY_SIZE % (4 * TEAM) == 0 || group * TEAM + lane() % TEAM < KEY_SIZE / 4; }

KERNEL delta_scan(float* out, const Floats* scaled, const Floats* factors, const Half* v, i64 v_stride,
                  Floats* states, i64 states_stride, const int* pass_starts, const int* sources,
                  const int* targets, int rows, int keys, int values, int value_size) {
  int runs = divide_up(value_size, BLOCK_COLUMNS), head = blockIdx.y / runs, real = pass_starts[rows];
  int column = blockIdx.y % runs * BLOCK_COLUMNS + threadIdx.x / TEAM * COLUMNS;
  // Shuffles need every lane, so a team past the last column repeats it and writes nothing.
  bool writes = column < value_size;
  column = head * value_size + min(column, value_size - COLUMNS);
  states += column * (KEY_SIZE / 4) + lane() % TEAM;
  scaled += head / (values / keys) * (KEY_SIZE / 2) + lane() % TEAM;

  auto fetch = [&](i64 row) {
    Inputs in = {};
    const Floats* query = scaled + row * keys * (KEY_SIZE / 2);
    UNROLL for (int g = 0; g < GROUPS; ++g)
      if (holds(g)) in.query[g] = query[g * TEAM], in.key[g] = query[KEY_SIZE / 4 + g * TEAM];
    UNROLL for (int c = 0; c < COLUMNS; ++c) in.value[c] = widen(v[row * v_stride + column + c]);
    in.factors = factors[row * values + head], in.target = targets[row];
    return in;
  };

  for (int pass = blockIdx.x; pass < rows && pass_starts[pass] < real; pass += gridDim.x) {
    int first = pass_starts[pass], end = pass_starts[pass + 1];
    Floats state[COLUMNS][GROUPS] = {};
    UNROLL for (int c = 0; c < COLUMNS; ++c)
      UNROLL for (int g = 0; g < GROUPS; ++g)
        if (writes && holds(g)) state[c][g] = states[sources[first] * states_stride + c * (KEY_SIZE / 4) + g * TEAM];
    Inputs next = fetch(first);
    NO_UNROLL for (i64 row = first; row < end; ++row) {
      // The next row's inputs arrive while this one's are used.
      Inputs in = next;
      if (row + 1 < end) next = fetch(row + 1);
      float decay = in.factors.at[DECAY];
      UNROLL for (int c = 0; c < COLUMNS; ++c) {
        float recalled = 0, output = 0;
        UNROLL for (int i = 0; i < 4 * GROUPS; ++i) {
          recalled = fmaf(state[c][i / 4].at[i % 4], in.key[i / 4].at[i % 4], recalled);
          output = fmaf(state[c][i / 4].at[i % 4], in.query[i / 4].at[i % 4], output);
        }
        recalled = warp_reduce<TEAM>(recalled, Sum()), output = warp_reduce<TEAM>(output, Sum());
        float change = fmaf(recalled, -decay, in.value[c]) * in.factors.at[STRENGTH];
        UNROLL for (int i = 0; i < 4 * GROUPS; ++i)
          state[c][i / 4].at[i % 4] = fmaf(change, in.key[i / 4].at[i % 4], state[c][i / 4].at[i % 4] * decay);
        if (writes && lane() % TEAM == 0)
          out[row * values * value_size + column + c] = fmaf(change, in.factors.at[QUERY_TIMES_KEY], output * decay);
      }
      if (writes && (row + 1 == end || next.target != in.target))
        UNROLL for (int c = 0; c < COLUMNS; ++c)
          UNROLL for (int g = 0; g < GROUPS; ++g)
            if (holds(g)) states[in.target * states_stride + c * (KEY_SIZE / 4) + g * TEAM] = state[c][g];
    }
  }
}
