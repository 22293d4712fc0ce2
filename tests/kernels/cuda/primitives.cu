// Exposes each primitive of hardware.cuh. One warp.
#include "common.cuh"

// `a` and `b` are 16 x 16.
KERNEL primitives(const Vector* a, const Vector* b, const float* x, Half* copied, int* fragments,
                  float* products, Half* rounded, float* widened, float* powers, int* shuffled,
                  Half* fused, int* bits) {
  Vector(&tiles)[3][16][2] = dynamic_shared<Vector[3][16][2]>();
  int row = lane() / 2, column = lane() % 2, g = lane() / 4, t = lane() % 4;
  copy_async(&tiles[0][row][column], a + lane(), true);
  copy_async(&tiles[1][row][column], b + lane(), true);
  commit_copies();
  copy_async(&tiles[2][row][column], a + lane(), row % 2 == 0);
  commit_copies();
  wait_copies<1>();
  __syncthreads();

  u32 left[4], right[4];
  load_matrices(left, &tiles[0][lane() % 16][lane() / 16]);
  load_matrices_transposed(right, &tiles[1][lane() % 16][lane() / 16]);
  for (int i = 0; i < 4; ++i)
    fragments[i * WARP + lane()] = left[i], fragments[(4 + i) * WARP + lane()] = right[i];
  for (int n = 0; n < 2; ++n) {
    float sums[4] = {1, 1, 1, 1};
    multiply_add(sums, left, right[2 * n], right[2 * n + 1]);
    for (int i = 0; i < 4; ++i) products[(g + i / 2 * 8) * 16 + 8 * n + 2 * t + i % 2] = sums[i];
  }

  wait_copies<0>();
  reinterpret_cast<Vector*>(copied)[lane()] = tiles[2][row][column];
  reinterpret_cast<u32*>(rounded)[lane()] = narrow_pair(x[2 * lane()], x[2 * lane() + 1]);
  widened[lane()] = widen(narrow(x[lane()]));
  powers[lane()] = fast_exp2(x[lane()]);
  shuffled[lane()] = shuffle(10 * lane(), (lane() + 5) % WARP);

  const u32 *first = a->pairs, *second = b->pairs;
  u32* results = reinterpret_cast<u32*>(fused);
  results[lane()] = fma_pairs(first[lane()], second[lane()], first[WARP + lane()]);
  // Subnormals, times 1024.
  results[WARP + lane()] = multiply_pairs(twice(lane()), narrow_pair(1024.0f, -1024.0f));
  bits[lane()] = mask_and_set(0x01010101 * lane(), 0x000f000f, 0x43004300);
  bits[WARP + lane()] = __byte_perm(0x13121110, 0x17161514, 0x0700 + lane() % 8);
}
