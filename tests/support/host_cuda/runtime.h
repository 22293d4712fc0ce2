// What runtime.cpp offers to kernels that are compiled for the host.
struct Index {
  unsigned x, y, z;
};

extern "C" {
extern Index threadIdx, blockIdx, gridDim;

// Ends the launch with this message.
[[noreturn]] void host_fail(const char* message);
void* host_shared(unsigned long bytes, bool dynamic);
void host_barrier();
void host_copy_async(void* target, const void* source, bool wanted);
void host_commit_copies();
void host_wait_copies(int pending);
unsigned host_shuffle(unsigned word, int source);
void host_load_matrices(unsigned* m, const void* row, bool transposed);
void host_multiply_add(float* c, const unsigned* a, unsigned b0, unsigned b1, bool bf16);
unsigned host_fma_pairs(unsigned a, unsigned b, unsigned c, bool bf16);
float host_widen_float16(unsigned short bits);
unsigned short host_narrow(float value, bool bf16);
}
