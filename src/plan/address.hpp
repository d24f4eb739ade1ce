#pragma once

#include <cstddef>
#include <cstdint>

namespace fp8comm::detail {

/// The memory that a plan can name. The executor supplies the pointers anew for each call.
enum class Buffer : std::uint8_t {
  // These make up the workspace.
  messages,     ///< What a chunk sends and receives. Each chunk in flight has its own.
  amax_table,   ///< The largest magnitudes of scale groups that one kernel cannot measure.
  sum_scratch,  ///< Sums in f32 that a later kernel quantizes.
  staging,      ///< Dense copies of inputs.
  // These belong to peer memory.
  own_peer,  ///< This rank's buffer for the next exchange.
  peer,      ///< Each rank's buffer of the last exchange, by rank.

  tensor,  ///< The caller's tensors: see input_of() and output_of().
  held,    ///< Further memory of the caller's, which outlasts the call.
  none
};
constexpr std::size_t kWorkspaceBuffers = static_cast<std::size_t>(Buffer::own_peer);
constexpr std::size_t kBuffers = static_cast<std::size_t>(Buffer::none) + 1;

struct Address {
  Buffer buffer = Buffer::none;
  std::uint32_t index = 0;
  std::size_t offset = 0;

  explicit operator bool() const { return buffer != Buffer::none; }
  Address operator+(std::size_t bytes) const { return {buffer, index, offset + bytes}; }
  [[nodiscard]] bool is_in_buffer_of(const Address& other) const {
    return buffer == other.buffer && index == other.index;
  }
};

// A call brings four pointers for each item: its input's data and scales, then its output's.

inline Address input_of(std::size_t item) {
  return {Buffer::tensor, static_cast<std::uint32_t>(4 * item)};
}
inline Address output_of(std::size_t item) {
  return {Buffer::tensor, static_cast<std::uint32_t>(4 * item + 2)};
}
inline Address scales_of(const Address& data) { return {Buffer::tensor, data.index + 1}; }

}  // namespace fp8comm::detail
