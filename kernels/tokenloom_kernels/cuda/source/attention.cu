// Paged attention on tensor cores, with an online softmax. The grid is (KV heads * SHARES, tasks).
//
// A warp owns WARP_TILES tiles of 16 lines. Values arrive while scores are computed, and the next keys
// while values are weighed. A line's arithmetic is the same in every block shape.
//
// A value of VALUE_SIZE may be too wide for the registers. It is cut into SHARES, each with its own blocks.
// If LATENT, a page has only keys, and each ends with its value.
#include "attention_mask.cuh"
#include "attention_task.cuh"
#include "cached.cuh"
#include "reduce.cuh"

constexpr int LINES = THREADS / WARP * WARP_TILES * 16;
constexpr int VECTORS = HEAD_SIZE / 8, SHARE_VECTORS = VALUE_SIZE / SHARES / 8;
// A load from the cache becomes WIDENING Vectors. The counts are for one head.
constexpr int WIDENING = sizeof(Half) / sizeof(Cached), SLOT_LOADS = VECTORS / WIDENING;
constexpr int PAGE_LOADS = PAGE_SIZE * SLOT_LOADS, STEP_PAGES = STEP_KEYS / PAGE_SIZE;

// The largest tiles take every register. With an FP8 cache, and on sm_100, even the task's number is one too
// many, and waits in shared memory.
constexpr bool CROWDED = WARP_TILES * HEAD_SIZE > 128;
#if FP8_CACHE || __CUDA_ARCH__ >= 1000
constexpr bool PARKS_NUMBER = CROWDED;
#else
constexpr bool PARKS_NUMBER = false;
#endif

struct Shared {
  // The spare vector puts eight rows in different banks.
  Vector queries[LINES][VECTORS + 1], keys[STEP_KEYS][VECTORS + 1], values[STEP_KEYS][SHARE_VECTORS + 1];
  u64 visible[LINES];
  Sight sights[LINES];
  int numbers[THREADS];
};

// Accumulator fragments: element i of [m][n] is at line own_line(m, i / 2), column 8n + own_column() + i % 2.
using Scores = float[WARP_TILES][STEP_KEYS / 8][4];
using Outputs = float[WARP_TILES][SHARE_VECTORS][4];
using Softmaxes = Softmax[WARP_TILES][2];

DEVICE int tile_line(int m) { return (warp() * WARP_TILES + m) * 16; }
DEVICE int own_line(int m, int half) { return tile_line(m) + 8 * half + lane() / 4; }
DEVICE int own_column() { return lane() % 4 * 2; }

// This thread's share of a step's keys or values. A warp takes consecutive keys, a lane always the same
// columns, so that all offsets are constants.
template <int PITCH> struct Share {
  static constexpr int WARP_KEYS = STEP_KEYS / (THREADS / WARP), WIDTH = (PITCH - 1) / WIDENING;
  static constexpr int ACROSS = WIDTH % 8 == 0 ? 8 : WIDTH % 4 == 0 ? 4 : 2;
  u32 key = warp() * WARP_KEYS + lane() / ACROSS, column = lane() % ACROSS;

  DEVICE bool has(int v) const { return WIDTH % ACROSS == 0 || column + v < WIDTH; }
};

// Starts copying a step's keys or values. Lane i has the step's page i. Slots from `count` on become zero,
// since a weight of zero doesn't hide a NaN.
template <int PITCH>
DEVICE void fetch(Vector (&tile)[STEP_KEYS][PITCH], const Bytes* head, u32 page_stride, int lane_page,
                  int count) {
  Share<PITCH> own;
  constexpr int RUN = own.WARP_KEYS < PAGE_SIZE ? own.WARP_KEYS : PAGE_SIZE;
  UNROLL for (int run = 0; run < own.WARP_KEYS; run += RUN) {
    u32 page = shuffle(lane_page, (own.key + run) / PAGE_SIZE);
    const Bytes* source = head + ((u64)page * page_stride + (own.key % PAGE_SIZE * SLOT_LOADS + own.column));
    Vector* target = &tile[own.key][own.column * WIDENING] + run * PITCH;
    UNROLL for (int key = 0; key < RUN; key += WARP / own.ACROSS)
      UNROLL for (int v = 0; v < own.WIDTH; v += own.ACROSS)
        if (own.has(v))
          copy_async(target + key * PITCH + v * WIDENING, source + key * SLOT_LOADS + v,
                     run + key < count - (int)own.key);
  }
  commit_copies();
}

// Waits for this thread's copies. It widens those that it made itself, so that needs no barrier.
template <int PITCH> DEVICE void receive(Vector (&tile)[STEP_KEYS][PITCH]) {
  wait_copies<0>();
  Share<PITCH> own;
  Vector* first = &tile[own.key][own.column * WIDENING];
  if (FP8_CACHE)
#pragma unroll(CROWDED ? 1 : STEP_KEYS)
    for (int key = 0; key < own.WARP_KEYS; key += WARP / own.ACROSS)
      UNROLL for (int v = 0; v < own.WIDTH; v += own.ACROSS)
        if (own.has(v)) widen_in_place(first + key * PITCH + v * WIDENING);
}

DEVICE void score(Scores& scores, const Shared& shared) {
  UNROLL for (int k = 0; k < HEAD_SIZE / 16; ++k) {
    u32 a[WARP_TILES][4], b[4];
    UNROLL for (int m = 0; m < WARP_TILES; ++m)
      load_matrices(a[m], &shared.queries[tile_line(m) + lane() % 16][2 * k + lane() / 16]);
    UNROLL for (int n = 0; n < STEP_KEYS / 16; ++n) {
      load_matrices(b, &shared.keys[16 * n + lane() / 16 * 8 + lane() % 8][2 * k + lane() / 8 % 2]);
      UNROLL for (int m = 0; m < WARP_TILES; ++m) {
        multiply_add(scores[m][2 * n], a[m], b[0], b[1]);
        multiply_add(scores[m][2 * n + 1], a[m], b[2], b[3]);
      }
    }
  }
}

// Turns scores into weights, and rescales what has been summed. Each lane totals only its own columns.
DEVICE void soften(Scores& scores, Outputs& outputs, Softmaxes& softmaxes, const u64* visible, float scale) {
  UNROLL for (int m = 0; m < WARP_TILES; ++m)
    UNROLL for (int half = 0; half < 2; ++half) {
      auto at = [&](int i) -> float& { return scores[m][i / 2][2 * half + i % 2]; };
      u64 hidden = ~visible[own_line(m, half)] >> own_column();
      if (hidden)
        UNROLL for (int i = 0; i < STEP_KEYS / 4; ++i)
          if (hidden >> (i / 2 * 8 + i % 2) & 1) at(i) = -INFINITE;

      float highest = at(0);
      UNROLL for (int i = 1; i < STEP_KEYS / 4; ++i) highest = fmaxf(highest, at(i));
      Softmax& softmax = softmaxes[m][half];
      float peak = fmaxf(softmax.peak, warp_reduce<4>(highest, Max()) * scale);
      float base = baseline(peak), shrink = fast_exp2(softmax.peak - base);
      softmax = {peak, softmax.total * shrink};
      UNROLL for (int i = 0; i < STEP_KEYS / 4; ++i)
        softmax.total += at(i) = fast_exp2(fmaf(at(i), scale, -base));
      UNROLL for (int i = 0; i < 2 * SHARE_VECTORS; ++i) outputs[m][i / 2][2 * half + i % 2] *= shrink;
    }
}

DEVICE void weigh_values(Outputs& outputs, const Scores& weights, const Shared& shared) {
  UNROLL for (int k = 0; k < STEP_KEYS / 16; ++k) {
    // Two accumulator fragments side by side have the layout of one left operand.
    u32 a[WARP_TILES][4], b[4];
    UNROLL for (int m = 0; m < WARP_TILES; ++m)
      UNROLL for (int i = 0; i < 4; ++i)
        a[m][i] = narrow_pair(weights[m][2 * k + i / 2][i % 2 * 2], weights[m][2 * k + i / 2][i % 2 * 2 + 1]);
    UNROLL for (int n = 0; n < SHARE_VECTORS / 2; ++n) {
      load_matrices_transposed(b, &shared.values[16 * k + lane() % 16][2 * n + lane() / 16]);
      UNROLL for (int m = 0; m < WARP_TILES; ++m) {
        multiply_add(outputs[m][2 * n], a[m], b[0], b[1]);
        multiply_add(outputs[m][2 * n + 1], a[m], b[2], b[3]);
      }
    }
  }
}

// `scale` includes log2(e). The partial results are [split tasks][KV heads][LINES].
KERNEL attention(Half* out, float* partial_outputs, Softmax* partial_softmaxes, const Vector* queries,
                 i64 queries_stride, const Bytes* cache, i64 cache_stride, const float* sinks,
                 const Task* tasks, const int* task_count, const int* slots, const int* mask_starts,
                 const int* mask_counts, const int* lists, int group, int query_spacing, int window,
                 float scale) {
  Shared& shared = dynamic_shared<Shared>();
  int key_head = blockIdx.x / SHARES, key_heads = gridDim.x / SHARES, page_stride = cache_stride;
  int first_column = blockIdx.x % SHARES * (VALUE_SIZE / SHARES);
  const Bytes* keys = cache + key_head * PAGE_LOADS;
  const Bytes* values = keys + (LATENT ? (VECTORS - VALUE_SIZE / 8) / WIDENING : key_heads * PAGE_LOADS);
  values += first_column / 8 / WIDENING;

  for (int number = blockIdx.y; number < *task_count; number += gridDim.y) {
    const Task task = tasks[number];
    if (PARKS_NUMBER) shared.numbers[threadIdx.x] = number;
    auto page_of = [&](int step) {
      int index = step * STEP_PAGES + lane() % STEP_PAGES;
      return index * PAGE_SIZE < task.end_slot ? lists[task.page_start + index] : 0;
    };
    // A tile's spare lines repeat its last, and are never written.
    auto clamped = [&](int line) { return min(task.first_line + line, task.end_line - 1); };

    int page = page_of(task.first_step);
    if (task.first_step < task.end_step) {
      NO_UNROLL for (int i = threadIdx.x; i < LINES * VECTORS; i += THREADS) {
        i64 head = head_offset(clamped(i / VECTORS), group, key_head, queries_stride, query_spacing);
        copy_async(&shared.queries[i / VECTORS][i % VECTORS], queries + head + i % VECTORS, true);
      }
      fetch(shared.keys, keys, page_stride, page, task.end_slot - task.first_step * STEP_KEYS);
    }
    if (threadIdx.x < LINES) {
      int row = clamped(threadIdx.x) / group;
      shared.sights[threadIdx.x] = {slots[row], mask_starts[row], mask_starts[row] + mask_counts[row], 0, 0};
    }

    Outputs outputs = {};
    Softmaxes softmaxes;
    UNROLL for (int m = 0; m < WARP_TILES; ++m) softmaxes[m][0] = softmaxes[m][1] = {-INFINITE, 0.0f};
    NO_UNROLL for (int step = task.first_step; step < task.end_step; ++step) {
      int first = step * STEP_KEYS;
      receive(shared.keys);
      // The keys are whole, and every warp has finished with the last values and mask.
      __syncthreads();
      fetch(shared.values, values, page_stride, page, task.end_slot - first);
      page = page_of(step + 1);
      if (threadIdx.x < LINES)
        shared.visible[threadIdx.x] = shared.sights[threadIdx.x].visible(first, window, lists);
      Scores scores = {};
      score(scores, shared);

      receive(shared.values);
      // The values and the mask are whole, and every warp has finished with the keys.
      __syncthreads();
      // The sooner the next keys start the better, but the largest tiles have no registers for it yet.
      if (CROWDED) soften(scores, outputs, softmaxes, shared.visible, scale);
      if (step + 1 < task.end_step)
        fetch(shared.keys, keys, page_stride, page, task.end_slot - first - STEP_KEYS);
      if (!CROWDED) soften(scores, outputs, softmaxes, shared.visible, scale);
      weigh_values(outputs, scores, shared);
    }

    if (PARKS_NUMBER) number = shared.numbers[threadIdx.x];
    // Read again, so that the loop above needn't hold it in registers.
    const Task done = tasks[number];
    UNROLL for (int m = 0; m < WARP_TILES; ++m)
      UNROLL for (int half = 0; half < 2; ++half) {
        float total = warp_reduce<4>(softmaxes[m][half].total, Sum());
        int line = done.first_line + own_line(m, half);
        if (line >= done.end_line) continue;
        if (done.parts > 1) {
          int partial = (number * key_heads + key_head) * LINES + own_line(m, half);
          if (first_column + own_column() == 0)
            partial_softmaxes[partial] = {softmaxes[m][half].peak, total};
          float* target = partial_outputs + (i64)partial * VALUE_SIZE + first_column + own_column();
          UNROLL for (int i = 0; i < 2 * SHARE_VECTORS; ++i)
            target[i / 2 * 8 + i % 2] = outputs[m][i / 2][2 * half + i % 2];
        } else {
          float factor = normalizer({softmaxes[m][half].peak, total}, sinks, key_head * group + line % group);
          Half* head = out + head_offset(line, group, key_head, key_heads * group * VALUE_SIZE, VALUE_SIZE);
          UNROLL for (int n = 0; n < SHARE_VECTORS; ++n)
            *reinterpret_cast<u32*>(head + first_column + 8 * n + own_column()) =
                narrow_pair(outputs[m][n][2 * half] * factor, outputs[m][n][2 * half + 1] * factor);
        }
      }
  }
}
