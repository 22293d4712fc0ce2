// A short causal convolution. A thread takes one channel through a pass, with its window in registers.
// The grid is (shares of the passes, runs of channels).
#include "recurrence.cuh"

// This many rows are loaded at once, or each would wait for memory by itself.
constexpr int AHEAD = 8;

KERNEL convolve(Half* out, const Half* x, i64 x_stride, const float* weight, const float* bias, float* states,
                i64 states_stride, const int* pass_starts, const int* sources, const int* targets, int rows,
                int channels, int gated) {
  int channel = blockIdx.y * THREADS + threadIdx.x, real = pass_starts[rows];
  if (channel >= channels) return;
  out += channel, x += channel, states += channel;
  for (i64 row = real + blockIdx.x; row < rows; row += gridDim.x) out[row * channels] = narrow(0.0f);
  float weights[TAPS], window[TAPS], offset = bias ? bias[channel] : 0.0f;
  UNROLL for (int t = 0; t < TAPS; ++t) weights[t] = weight[t * channels + channel];

  for (int pass = blockIdx.x; pass < rows && pass_starts[pass] < real; pass += gridDim.x) {
    int first = pass_starts[pass], end = pass_starts[pass + 1];
    UNROLL for (int t = 1; t < TAPS; ++t) window[t] = states[sources[first] * states_stride + (t - 1) * channels];
    NO_UNROLL for (int start = first; start < end; start += AHEAD) {
      float inputs[AHEAD], gates[AHEAD];
      int saved_to[AHEAD + 1];
      UNROLL for (int n = 0; n <= AHEAD; ++n) saved_to[n] = start + n < end ? targets[start + n] : -1;
      UNROLL for (int n = 0; n < AHEAD; ++n) {
        const Half* own = x + min(start + n, end - 1) * x_stride;
        inputs[n] = gated ? widen(own[0]) * widen(own[2 * channels]) : widen(own[0]);
        gates[n] = gated ? widen(own[channels]) : 0.0f;
      }
      UNROLL for (int n = 0; n < AHEAD; ++n) {
        if (start + n >= end) continue;
        UNROLL for (int t = 1; t < TAPS; ++t) window[t - 1] = window[t];
        window[TAPS - 1] = inputs[n];
        float y = offset;
        UNROLL for (int t = 0; t < TAPS; ++t) y = fmaf(window[t], weights[t], y);
        out[(i64)(start + n) * channels] = narrow(y * (gated ? gates[n] : sigmoid(y)));
        if (saved_to[n] != saved_to[n + 1])
          UNROLL for (int t = 1; t < TAPS; ++t) states[saved_to[n] * states_stride + (t - 1) * channels] = window[t];
      }
    }
  }
}
