// What the two products share: copying DEPTH inputs of BANDS bands to shared memory, and finding a group.
#include "quantized.cuh"

constexpr int VECTORS = DEPTH / 8;
// A band's share of a stage, in vectors, and the threads that copy it.
constexpr int BAND_VECTORS = DEPTH * BITS / 16, BAND_THREADS = THREADS / BANDS;
#if BITS == 16
constexpr bool BY_OUTPUT = true;
#else
constexpr bool BY_OUTPUT = CODES == E4M3;
constexpr int HEAD_VECTORS = (DEPTH > BLOCK ? DEPTH / BLOCK : 1) * HEAD_BYTES / 2;
#endif

struct StagedBand {
#if BITS == 16
  // The spare vector puts eight rows in different banks.
  Vector rows[8][VECTORS + 1];
#else
  Brick bricks[DEPTH / 32];
  // Those of every block that the inputs lie in.
  Vector heads[HEAD_VECTORS];
#endif
};

#if BITS < 16
// The scales of a lane's outputs in COUNT bands, for a run of INPUTS inputs. The run starts at input `first`
// of a row, and at `staged` in its stage. Both are multiples of INPUTS.
template <int COUNT, int INPUTS> struct RunScales {
  static constexpr int GROUPS = INPUTS > GROUP ? INPUTS / GROUP : 1;
  static_assert(BLOCK == GROUP || COUNT * GROUPS % 4 == 0, "packed scales are read four at a time");
  Scale all[COUNT * GROUPS];

  DEVICE RunScales(const StagedBand* bands, u32 first, u32 staged) {
    auto read = [&](u32 index) {
      u32 input = index % GROUPS * GROUP, block = staged / BLOCK + input / BLOCK;
      const u8* heads = reinterpret_cast<const u8*>(bands[index / GROUPS].heads);
      return scale_of(heads + (8 * block + lane() / 4) * HEAD_BYTES, (first + input) % BLOCK / GROUP);
    };
    UNROLL for (int i = 0; i < COUNT * GROUPS; ++i) {
      if (BLOCK == GROUP) {
        all[i] = read(i);
      } else if (i % 4 == 0) {
        // Packed scales take long to read, so the four lanes that have one output each read one.
        Scale own = read(i + lane() % 4);
        UNROLL for (int t = 0; t < 4; ++t) {
          int source = lane() / 4 * 4 + t;
          all[i + t] = {shuffle(own.scale, source), HAS_MINIMUM ? shuffle(own.minimum, source) : 0.0f};
        }
      }
    }
  }

  DEVICE const Scale* from(int band, int input) const { return all + band * GROUPS + input / GROUP; }
};
#endif

// Where vector `v` of a staged band comes from. In global memory a band is eight rows, or one run of bricks.
struct Place {
  int row, column;
};

DEVICE constexpr Place place_of(int v) {
  if (BITS == 16) return {v / VECTORS, v % VECTORS};
  return BY_OUTPUT ? Place{v % 16 / 2, v / 16 * 2 + v % 2} : Place{0, v};
}

// One thread's part in copying its band. Its places differ by constants, as all counts are powers of two.
struct BandReader {
  const Vector *codes, *heads;
  // How far this thread's first place is from the matrix's edges.
  int rows_left, columns_left;

  static DEVICE int band() { return threadIdx.x % THREADS / BAND_THREADS; }
  static DEVICE int own() { return threadIdx.x % BAND_THREADS; }
  static DEVICE int width(int inputs) { return inputs / 8 * BITS / (BY_OUTPUT ? 16 : 2); }

  // The band that starts at output `first`, from which `outputs` remain.
  DEVICE BandReader(const u8* all_codes, const u8* all_heads, i64 first, int outputs, int inputs) {
    Place place = place_of(own());
    codes = reinterpret_cast<const Vector*>(all_codes + first * (inputs / 8 * BITS));
    codes += place.row * width(inputs) + place.column;
    rows_left = outputs - place.row, columns_left = width(inputs) - place.column;
#if BITS < 16
    heads = reinterpret_cast<const Vector*>(all_heads) + first / 8 * head_vectors(inputs) + own();
#endif
  }

  // Starts the copies. What lies outside the matrix becomes zero.
  DEVICE void fetch(StagedBand (&bands)[BANDS], u32 step, int inputs) const {
    StagedBand& staged = bands[band()];
    int first = step * (BY_OUTPUT ? BAND_VECTORS / 8 : BAND_VECTORS);
    UNROLL for (int v = 0; v < BAND_VECTORS; v += BAND_THREADS) {
      Place place = place_of(v);
#if BITS == 16
      Vector* target = &staged.rows[place_of(own()).row + place.row][place_of(own()).column + place.column];
#else
      Vector* target = reinterpret_cast<Vector*>(staged.bricks) + own() + v;
#endif
      if (v + BAND_THREADS <= BAND_VECTORS || own() + v < BAND_VECTORS)
        copy_async(target, codes + first + place.row * width(inputs) + place.column,
                   place.row < rows_left && place.column < columns_left - first);
    }
#if BITS < 16
    first = step * DEPTH / BLOCK * HEAD_BYTES / 2;
    bool exists = rows_left + place_of(own()).row > 0;
    UNROLL for (int v = 0; v < HEAD_VECTORS; v += BAND_THREADS)
      if (v + BAND_THREADS <= HEAD_VECTORS || own() + v < HEAD_VECTORS)
        copy_async(staged.heads + own() + v, heads + first + v,
                   exists && first + own() + v < head_vectors(inputs));
#endif
  }
};

// The rows of one block, and where their matrix starts in a stack.
struct RowTile {
  int first, count, first_output;
};

// Group g's tiles are numbered from starts[g] / size + g, which leaves room for all of them. So some tiles
// have no rows, and their count isn't positive.
DEVICE RowTile row_tile(int tile, int size, int rows, int outputs, const int* starts, const int* matrices,
                        int groups) {
  if (!groups) return {tile * size, min(size, rows - tile * size), 0};
  // The lanes test 32 groups at a time, so that few loads wait for one another.
  int group = -1;
  for (int g = lane(); g < groups; g += WARP)
    if (starts[g] / size + g <= tile) group = g;
  UNROLL for (int distance = WARP / 2; distance; distance /= 2)
    group = max(group, shuffle(group, lane() ^ distance));
  int first = (tile - group) * size + starts[group] % size;
  return {first, min(size, starts[group + 1] - first), matrices[group] * outputs};
}
