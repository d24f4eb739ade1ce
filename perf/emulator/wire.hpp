#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace fp8comm::emulator {

/// `count` messages of `bytes` each, at equal steps. With a null `to` they are only read.
struct Copies {
  const std::byte* from;
  std::byte* to;
  std::int64_t bytes;
  std::int64_t count = 1;
  std::int64_t from_step = 0;
  std::int64_t to_step = 0;
};

/// A kernel's arguments have room for so many.
constexpr std::size_t kMostCopies = 64;

/// The node's link and the network.
constexpr int kLinks = 2;

/// What a transfer takes, as machines.py works it out. Alone, it lasts for its latency and then for
/// the longest of its channels' and links' times.
struct Cost {
  std::int64_t channels;  ///< Each holds an SM. Zero means that the machine refuses the transfer.
  std::int64_t host_ns;
  std::int64_t latency_ns;
  std::int64_t channel_ns;
  std::int64_t link_ns[kLinks];  ///< Transfers that meet on a link take turns on it.
};

/// Queues a kernel that lasts as long as `cost` says, and makes the copies evenly over that time.
cudaError_t launch_transfer(std::span<const Copies> copies, const Cost& cost, cudaStream_t stream);

}  // namespace fp8comm::emulator
