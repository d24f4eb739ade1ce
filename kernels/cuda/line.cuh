#pragma once

#include "kernels/cuda/grids.hpp"

namespace fp8comm::detail::cuda {

constexpr int kChunk = sizeof(uint4);
constexpr int kSpanChunks = kSpanBytes / kChunk;

/// A thread's share of shared memory, which holds one span in chunks of 16 bytes.
///
/// Neighbours keep their chunks in different orders, and so in different banks. Padding would do
/// that too, but an asynchronous copy that straddles 128 bytes here reads its sectors twice.
class Line {
 public:
  explicit __device__ Line(unsigned thread) : first_(thread * kSpanChunks + thread % 8) {}

  __device__ __forceinline__ uint4& operator[](int chunk) const {
    __shared__ __align__(128) uint4 chunks[kThreads * kSpanChunks];
    return chunks[first_ ^ chunk];
  }

  [[nodiscard]] __device__ std::byte byte(unsigned at) const {
    return reinterpret_cast<const std::byte*>(&(*this)[at / kChunk])[at % kChunk];
  }

  /// Block number `index`, of a type that is an array `word` of whole chunks.
  template <class Block>
  [[nodiscard]] __device__ __forceinline__ Block read(int index) const {
    constexpr int kChunks = sizeof(Block) / kChunk;
    Block block;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint4 chunk = (*this)[index * kChunks + i];
      memcpy(block.word + 4 * i, &chunk, sizeof chunk);
    }
    return block;
  }

  template <class Block>
  __device__ __forceinline__ void write(int index, const Block& block) const {
    constexpr int kChunks = sizeof(Block) / kChunk;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const std::uint32_t* word = block.word + 4 * i;
      (*this)[index * kChunks + i] = {word[0], word[1], word[2], word[3]};
    }
  }

 private:
  unsigned first_;
};

}  // namespace fp8comm::detail::cuda
