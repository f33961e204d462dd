// Reads floats once and does nothing with them: the baseline of the `score` benchmark.
// Loaded by: memra-sampler

struct Arguments {
  const float4* values;
  unsigned long long count;
  float* sink;  // written only if a value is +inf, so that the loads cannot be left out
};

// Each thread has four loads in flight, and the grid covers the values exactly once.
extern "C" __global__ void read_once(Arguments arguments) {
  const unsigned long long first = 4ull * blockIdx.x * blockDim.x + threadIdx.x;
  float4 loaded[4] = {};
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (first + i * blockDim.x < arguments.count)
      loaded[i] = arguments.values[first + i * blockDim.x];
  float greatest = 0.0f;
#pragma unroll
  for (const float4& four : loaded)
    greatest = fmaxf(greatest, fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w)));
  if (isinf(greatest)) *arguments.sink = greatest;
}
