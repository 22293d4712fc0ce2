// LoRA on one head's part of a matrix, or on that part's transpose. The grid is (rows, heads).
#include "reduce.cuh"

constexpr int MAX_RANK = 256;

KERNEL adapt_heads(Half* y, i64 y_stride, const Half* x, i64 x_stride, int head_spacing, const int* row_slots,
                   const int* entries, i64 entries_stride, const Half* memory, int inputs, int outputs,
                   int width, int transposed) {
  auto& low = static_shared<float[MAX_RANK]>();
  i64 row = blockIdx.x;
  const int* entry = entries + row_slots[row] * entries_stride;
  int head = blockIdx.y, rank = entry[1], latent = transposed ? outputs : inputs;
  if (rank == 0) return;
  x += row * x_stride + head * head_spacing, y += row * y_stride + head * outputs;
  const Half* down = memory + entry[0];
  const Half* up = down + rank * latent + head * width + (transposed ? 0 : width - outputs);
  const Half *first = transposed ? up : down, *second = transposed ? down : up;
  int up_stride = gridDim.y * width;
  int first_stride = transposed ? up_stride : latent, second_stride = transposed ? latent : up_stride;

  for (int r = warp(); r < rank; r += THREADS / WARP) {
    float sum = 0;
    for (int i = lane(); i < inputs; i += WARP)
      sum = fmaf(widen(x[i]), widen(first[r * first_stride + i]), sum);
    sum = warp_reduce(sum, Sum());
    if (lane() == 0) low[r] = sum;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < outputs; i += THREADS) {
    float sum = widen(y[i]);
    for (int r = 0; r < rank; ++r) sum = fmaf(low[r], widen(second[r * second_stride + i]), sum);
    y[i] = narrow(sum);
  }
}
