#pragma once

#include "kernels/cuda/grids.hpp"

namespace fp8comm::detail::cuda {

/// A packet is the 16 bytes that one vector load or store moves.
constexpr int kPacket = sizeof(uint4);
constexpr int kSpanPackets = kSpanBytes / kPacket;

/// A thread's share of shared memory, which holds one span as packets.
///
/// Neighbouring threads keep their packets in different orders, and so in different banks. Padding
/// would do that too, but an asynchronous copy that crosses a multiple of 128 bytes here reads its
/// sectors twice.
class SpanBuffer {
 public:
  explicit __device__ SpanBuffer(unsigned thread) : first_(thread * kSpanPackets + thread % 8) {}

  __device__ __forceinline__ uint4& operator[](int packet) const {
    __shared__ __align__(128) uint4 packets[kThreads * kSpanPackets];
    return packets[first_ ^ packet];
  }

  [[nodiscard]] __device__ std::byte& byte(unsigned at) const {
    return reinterpret_cast<std::byte*>(&(*this)[at / kPacket])[at % kPacket];
  }

  /// Reads the buffer as an array of `Block`, a type whose member `word` is a whole number of
  /// packets. The array starts at the packet numbered `origin`.
  template <class Block>
  [[nodiscard]] __device__ __forceinline__ Block read(int index, int origin = 0) const {
    constexpr int kPackets = sizeof(Block) / kPacket;
    Block block;
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      const uint4 packet = (*this)[origin + index * kPackets + i];
      memcpy(block.word + 4 * i, &packet, sizeof packet);
    }
    return block;
  }

  /// Here `word` may also end in half a packet.
  template <class Block>
  __device__ __forceinline__ void write(int index, const Block& block) const {
    constexpr int kHalves = sizeof block.word / sizeof(uint2);
#pragma unroll
    for (int i = 0; i < kHalves; i += 2 - kHalves % 2) {
      const std::uint32_t* word = block.word + 2 * i;
      if constexpr (kHalves % 2 == 0) {
        (*this)[index * (kHalves / 2) + i / 2] = {word[0], word[1], word[2], word[3]};
      } else {
        const unsigned half = index * kHalves + i;
        reinterpret_cast<uint2*>(&(*this)[half / 2])[half % 2] = {word[0], word[1]};
      }
    }
  }

 private:
  unsigned first_;
};

}  // namespace fp8comm::detail::cuda
