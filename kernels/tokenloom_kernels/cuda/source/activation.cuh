// The activation functions, for `activate.cu` and for products that end in one.
#include "common.cuh"

// erfc(z) is this polynomial to the power of -16, within 3e-7: Abramowitz and Stegun, 7.1.28.
DEVICE float gelu_of(float x) {
  float distance = -fmaxf(x < 0 ? x : -x, -6.0f), z = distance * 0.70710678f;
  float root = fmaf(fmaf(fmaf(4.30638e-5f, z, 2.765672e-4f), z, 1.520143e-4f), z, 0.0092705272f);
  root = fmaf(fmaf(fmaf(root, z, 0.0422820123f), z, 0.0705230784f), z, 1.0f);
  UNROLL for (int i = 0; i < 4; ++i) root *= root;
  return (x < 0 ? 0.0f : x) - __fdividef(0.5f * distance, root);
}

// SiLU unless one of the flags is set.
DEVICE float activated(float x, int gelu, int sigmoid, int exact_gelu) {
  // Three of them come from a sigmoid, since (1 + tanh(z)) / 2 = sigmoid(2z).
  constexpr float TWICE_ROOT_OF_2_OVER_PI = 1.5957691216057308f;
  float z = gelu ? TWICE_ROOT_OF_2_OVER_PI * fmaf(0.044715f * x * x, x, x) : x;
  float by_sigmoid = __fdividef(sigmoid ? 1.0f : x, 1.0f + fast_exp2(-LOG2_E * z));
  return exact_gelu ? gelu_of(x) : by_sigmoid;
}
