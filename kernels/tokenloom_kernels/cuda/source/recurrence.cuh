// What the kernels of recurrent layers share.
#include "reduce.cuh"

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * x)); }

// One row's numbers for one value head of the delta rule.
enum Factor { STRENGTH, DECAY, QUERY_TIMES_KEY };
