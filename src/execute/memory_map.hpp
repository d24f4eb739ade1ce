#pragma once

#include <array>
#include <span>

#include "src/execute/executor.hpp"

namespace fp8comm::detail {

/// Turns the addresses of a plan into the pointers of one run.
class MemoryMap {
 public:
  MemoryMap(const Plan& plan, const Bindings& bindings)
      : message_bytes_(plan.buffer_bytes.front()) {
    for (std::size_t i = 0; i < kBuffers; ++i) tables_[i] = &singles_[i];
    table(Buffer::tensor) = bindings.tensors.data();
    table(Buffer::held) = bindings.held.data();
    messages_ = bindings.workspace;
    if (messages_ == nullptr) return;
    std::byte* next = messages_ + plan.chunks_in_flight * message_bytes_;
    for (std::size_t i = 1; i < kWorkspaceBuffers; ++i)
      singles_[i] = std::exchange(next, next + plan.buffer_bytes[i]);
  }
  MemoryMap(const MemoryMap&) = delete;
  MemoryMap& operator=(const MemoryMap&) = delete;
  ~MemoryMap() = default;

  /// Each chunk in flight has a lane, and each lane its own Buffer::messages.
  void use_lane(std::size_t lane) { single(Buffer::messages) = messages_ + lane * message_bytes_; }
  void set_own_peer(std::byte* buffer) { single(Buffer::own_peer) = buffer; }
  void set_peers(std::span<std::byte* const> buffers) { table(Buffer::peer) = buffers.data(); }

  std::byte* operator[](const Address& address) const { return start_of(address) + address.offset; }

  /// Whether it lies in scales that the caller does not want.
  [[nodiscard]] bool is_left_out(const Address& address) const {
    return address.buffer == Buffer::tensor && start_of(address) == nullptr;
  }

 private:
  [[nodiscard]] std::byte* start_of(const Address& address) const {
    return tables_[static_cast<std::size_t>(address.buffer)][address.index];
  }
  std::byte*& single(Buffer buffer) { return singles_[static_cast<std::size_t>(buffer)]; }
  std::byte* const*& table(Buffer buffer) { return tables_[static_cast<std::size_t>(buffer)]; }

  std::array<std::byte*, kBuffers> singles_{};
  std::array<std::byte* const*, kBuffers> tables_{};
  std::byte* messages_;
  std::size_t message_bytes_;
};

}  // namespace fp8comm::detail
