// Runs a CUDA grid on one host thread, each CUDA thread a fiber.
//
// It is as unkind as the programming model allows. A warp runs until all its lanes are at a barrier before
// the next warp starts, shared memory starts as NaN, and an async copy spoils its target at once but
// delivers only at the wait.
#include "runtime.h"

#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <vector>

Index threadIdx, blockIdx, gridDim;

namespace {
constexpr int WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 32 << 10, POISON = 0xff;
constexpr unsigned long STATIC_LIMIT = 48 << 10, DYNAMIC_LIMIT = 99 << 10;

enum Wait { READY, FINISHED, BARRIER, SHUFFLE, LOAD, LOAD_TRANSPOSED, MULTIPLY_F16, MULTIPLY_BF16 };

struct Copy {
  void* target;
  const void* source;
  int group;
};

struct Fiber {
  Wait wait;
  // The operands of the warp operation that it waits at.
  unsigned word, other_word;
  const void* input;
  void* output;
  int groups;
  std::vector<Copy> copies;
  jmp_buf context;
};

Fiber fibers[MAX_THREADS], *current;
jmp_buf scheduler, launcher;
void (*kernel)(const void*);
const void* arguments;
const char* failure;
alignas(128) char shared[DYNAMIC_LIMIT];
unsigned long dynamic_bytes, shared_in_use;

void pause_at(Wait wait) {
  current->wait = wait;
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

void fiber_main() {
  while (true) {
    pause_at(FINISHED);
    kernel(arguments);
    if (!current->copies.empty()) host_fail("a thread ended with an async copy under way");
  }
}

// ucontext only gives a fiber its stack: swapcontext would make a system call at every switch.
[[gnu::noinline]] void create(int thread) {
  static char stacks[MAX_THREADS][STACK_BYTES + 320];
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
  makecontext(&context, fiber_main, 0);
  current = &fibers[thread];
  if (!_setjmp(scheduler)) setcontext(&context);
}

[[gnu::noinline]] void resume(int thread) {
  threadIdx.x = thread;
  current = &fibers[thread];
  if (!_setjmp(scheduler)) _longjmp(current->context, 1);
}

void check_shared(const void* pointer) {
  const char* at = static_cast<const char*>(pointer);
  if (at < shared || at + 16 > shared + shared_in_use) host_fail("an address is outside shared memory");
  if ((unsigned long)at % 16) host_fail("a shared address is misaligned");
}

void load_matrices(Fiber* lanes, bool transposed) {
  auto element = [&](int matrix, int row, int column) -> unsigned {
    return static_cast<const unsigned short*>(lanes[8 * matrix + row].input)[column];
  };
  for (int lane = 0; lane < WARP; ++lane)
    for (int matrix = 0, g = lane / 4, t = lane % 4; matrix < 4; ++matrix)
      static_cast<unsigned*>(lanes[lane].output)[matrix] =
          transposed ? element(matrix, 2 * t, g) | element(matrix, 2 * t + 1, g) << 16
                     : element(matrix, g, 2 * t) | element(matrix, g, 2 * t + 1) << 16;
}

[[gnu::always_inline]] inline float widen_half(unsigned pair, int which, bool bf16) {
  static const std::vector<float> float16s = [] {
    std::vector<float> table(1 << 16);
    for (int bits = 0; bits < 1 << 16; ++bits) table[bits] = host_widen_float16(bits);
    return table;
  }();
  unsigned bits = pair >> 16 * which & 0xffff;
  return bf16 ? __builtin_bit_cast(float, bits << 16) : float16s[bits];
}

void multiply_add(Fiber* lanes, bool bf16) {
  auto half = [&](unsigned pair, int which) { return widen_half(pair, which, bf16); };
  float a[16][16], b[16][8], product[16][8] = {};
  for (int lane = 0; lane < WARP; ++lane)
    for (int i = 0, g = lane / 4, t = lane % 4; i < 2; ++i) {
      for (int r = 0; r < 4; ++r)
        a[g + r % 2 * 8][2 * t + r / 2 * 8 + i] = half(static_cast<const unsigned*>(lanes[lane].input)[r], i);
      b[2 * t + i][g] = half(lanes[lane].word, i);
      b[2 * t + 8 + i][g] = half(lanes[lane].other_word, i);
    }
  for (int row = 0; row < 16; ++row)
    for (int k = 0; k < 16; ++k)
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
  for (int lane = 0; lane < WARP; ++lane)
    for (int i = 0; i < 4; ++i)
      static_cast<float*>(lanes[lane].output)[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

// Returns whether any lane stopped at a barrier.
bool run_warp(int first, bool backwards) {
  Fiber* lanes = fibers + first;
  while (true) {
    for (int i = 0; i < WARP; ++i)
      if (int lane = backwards ? WARP - 1 - i : i; lanes[lane].wait != FINISHED) resume(first + lane);
    Wait wait = lanes[0].wait;
    for (int lane = 1; lane < WARP; ++lane)
      if (lanes[lane].wait != wait) host_fail("the lanes of a warp wait at different operations");
    if (wait == FINISHED || wait == BARRIER) return wait == BARRIER;
    if (wait == SHUFFLE)
      for (int lane = 0; lane < WARP; ++lane)
        *static_cast<unsigned*>(lanes[lane].output) = lanes[lanes[lane].other_word % WARP].word;
    else if (wait == LOAD || wait == LOAD_TRANSPOSED) load_matrices(lanes, wait == LOAD_TRANSPOSED);
    else multiply_add(lanes, wait == MULTIPLY_BF16);
  }
}

void run_block(int threads, bool backwards) {
  shared_in_use = 0;
  for (int thread = 0; thread < threads; ++thread) fibers[thread].wait = READY, fibers[thread].copies.clear();
  for (int waiting = 1, warps = threads / WARP; waiting;) {
    waiting = 0;
    for (int i = 0; i < warps; ++i) waiting += run_warp((backwards ? warps - 1 - i : i) * WARP, backwards);
    if (waiting && waiting < warps) host_fail("some warps ended while others wait at a barrier");
  }
}
}  // namespace

// Returns null, or what went wrong.
extern "C" const char* host_launch(void (*entry)(const void*), const void* packed, unsigned x, unsigned y,
                                   int threads, unsigned long shared_bytes, bool backwards) {
  static int created = 0;
  if (threads % WARP || threads > MAX_THREADS || y > 65535 || shared_bytes > DYNAMIC_LIMIT)
    return "the launch is beyond a GPU's limits";
  if (_setjmp(launcher)) return created = 0, failure;
  while (created < threads) create(created++);
  kernel = entry, arguments = packed, dynamic_bytes = shared_bytes, gridDim = {x, y, 1};
  for (unsigned i = 0; i < x * y; ++i) {
    unsigned block = backwards ? x * y - 1 - i : i;
    blockIdx = {block % x, block / x, 0};
    run_block(threads, backwards);
  }
  return nullptr;
}

void host_fail(const char* message) {
  failure = message;
  _longjmp(launcher, 1);
}

void* host_shared(unsigned long bytes, bool dynamic) {
  if (bytes > (dynamic ? dynamic_bytes : STATIC_LIMIT)) host_fail("the kernel needs more shared memory");
  if (!shared_in_use) memset(shared, POISON, shared_in_use = bytes);
  return shared;
}

void host_barrier() { pause_at(BARRIER); }

void host_copy_async(void* target, const void* source, bool wanted) {
  static const char zeros[16] = {};
  check_shared(target);
  if ((unsigned long)source % 16) host_fail("an async copy's source is misaligned");
  memset(target, POISON, 16);
  current->copies.push_back({target, wanted ? source : zeros, current->groups});
}

void host_commit_copies() { ++current->groups; }

void host_wait_copies(int pending) {
  std::vector<Copy>& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < current->groups - pending; ++copy)
    memcpy(copy->target, copy->source, 16);
  copies.erase(copies.begin(), copy);
}

unsigned host_shuffle(unsigned word, int source) {
  unsigned result;
  current->word = word, current->other_word = source, current->output = &result;
  pause_at(SHUFFLE);
  return result;
}

void host_load_matrices(unsigned* m, const void* row, bool transposed) {
  check_shared(row);
  current->input = row, current->output = m;
  pause_at(transposed ? LOAD_TRANSPOSED : LOAD);
}

void host_multiply_add(float* c, const unsigned* a, unsigned b0, unsigned b1, bool bf16) {
  current->input = a, current->output = c, current->word = b0, current->other_word = b1;
  pause_at(bf16 ? MULTIPLY_BF16 : MULTIPLY_F16);
}

unsigned host_fma_pairs(unsigned a, unsigned b, unsigned c, bool bf16) {
  unsigned pair = 0;
  for (int i = 0; i < 2; ++i) {
    double exact = (double)widen_half(a, i, bf16) * widen_half(b, i, bf16) + widen_half(c, i, bf16);
    // Rounded to an odd float, so that the second rounding sees no false tie.
    float near = exact;
    unsigned bits = __builtin_bit_cast(unsigned, near);
    if (near != exact && bits % 2 == 0) bits += __builtin_fabs(exact) > __builtin_fabs(near) ? 1 : -1;
    pair |= (unsigned)host_narrow(__builtin_bit_cast(float, bits), bf16) << 16 * i;
  }
  return pair;
}

float host_widen_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

unsigned short host_narrow(float value, bool bf16) {
  if (value != value) return 0x7fff;
  if (!bf16) return __builtin_bit_cast(unsigned short, (_Float16)value);
  unsigned bits = __builtin_bit_cast(unsigned, value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
