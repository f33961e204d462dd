// Work that does nothing for a while, for the tests and benchmarks of waiting.
// Loaded by: memra-pinned

#include <cstdint>

struct Arguments {
  uint64_t nanoseconds;
  const volatile uint64_t* gate;  // ends the delay early once it is not 0; may be null
  volatile uint64_t* word;        // written at the end; may be null
  uint64_t value;
};

__device__ inline uint64_t now() {
  uint64_t nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

extern "C" __global__ void empty(Arguments) {}

extern "C" __global__ void delay(Arguments arguments) {
  if (arguments.nanoseconds) {
    const uint64_t start = now();
    while (now() - start < arguments.nanoseconds && !(arguments.gate && *arguments.gate)) {
    }
  }
  if (arguments.word) {
    __threadfence_system();
    *arguments.word = arguments.value;
  }
}

extern "C" __global__ void fault(Arguments) { __trap(); }
