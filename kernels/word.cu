// Writes a completion word, for cards whose streams cannot do it themselves.
// The Rust twin is the host branch of `Stream::write_u64`.
// Loaded by: memra-core

#include <cstdint>

struct Arguments {
  volatile uint64_t* word;
  uint64_t value;
};

extern "C" __global__ void write_word(Arguments arguments) {
  // Whoever sees the word must also see what the stream's earlier work wrote.
  __threadfence_system();
  *arguments.word = arguments.value;
}
