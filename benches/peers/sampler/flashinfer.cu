// FlashInfer's sampling kernels behind a C interface, so that they are timed without its Python.
#include <chrono>
#include <flashinfer/sampling.cuh>

namespace sampling = flashinfer::sampling;

// `Call` in contenders.py has the same fields.
struct Call {
  float* logits;
  float* probabilities;
  int* tokens;
  bool* valid;
  void* workspace;
  size_t workspace_bytes;
  cudaStream_t stream;
  uint64_t offset;  // into the random stream
  uint32_t rows, vocabulary;
  float temperature, top_p;
};

constexpr uint64_t SEED = 42;
constexpr bool DEPENDENT_LAUNCH = true, DETERMINISTIC = true;

extern "C" cudaError_t softmax(const Call* call) {
  return sampling::OnlineSoftmax<float>(call->logits, call->probabilities, call->rows,
                                        call->vocabulary, nullptr, call->temperature,
                                        call->workspace, call->workspace_bytes, DEPENDENT_LAUNCH,
                                        call->stream);
}

// A top-p of 1 draws from the whole row.
extern "C" cudaError_t sample(const Call* call) {
  if (cudaError_t error = softmax(call)) return error;
  if (call->top_p == 1.0f)
    return sampling::SamplingFromProb<float, int>(
        call->probabilities, call->tokens, call->valid, nullptr, call->rows, call->vocabulary,
        DETERMINISTIC, nullptr, SEED, nullptr, call->offset, call->stream);
  return sampling::TopPSamplingFromProb<float, int>(
      call->probabilities, call->tokens, call->valid, nullptr, nullptr, call->rows, call->top_p,
      call->vocabulary, DETERMINISTIC, nullptr, SEED, nullptr, call->offset, call->stream);
}

// Times one draw from its launch until its tokens are in pinned memory.
extern "C" cudaError_t time_to_host(const Call* call, int* pinned, double* microseconds) {
  const auto start = std::chrono::steady_clock::now();
  cudaError_t error = sample(call);
  if (!error)
    error = cudaMemcpyAsync(pinned, call->tokens, call->rows * sizeof(int), cudaMemcpyDeviceToHost,
                            call->stream);
  if (!error) error = cudaStreamSynchronize(call->stream);
  const auto elapsed = std::chrono::steady_clock::now() - start;
  *microseconds = std::chrono::duration<double, std::micro>(elapsed).count();
  return error;
}
