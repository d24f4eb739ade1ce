#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "fp8comm/stream.hpp"

// What ranks need of CUDA to reach each other's memory. The rules of gpu.hpp hold.

namespace fp8comm::detail::gpu {

/// A cudaIpcMemHandle_t.
using IpcHandle = std::array<std::byte, 64>;

/// Memory of the current device that other processes and devices can map.
std::shared_ptr<std::byte> allocate_shareable(std::size_t bytes);
IpcHandle export_memory(std::byte* data);
std::shared_ptr<std::byte> import_memory(const IpcHandle& handle);

/// Lets the current device read another of this process.
void enable_peer_access(int device);

/// Pins host memory for all devices, for as long as the result lives.
std::shared_ptr<void> pin(void* data, std::size_t bytes);
/// The address of pinned memory on the current device.
std::byte* device_address(void* pinned);

/// Identifies a stream. Unlike its handle, the number is never reused for another stream.
std::uint64_t stream_id(Stream stream);

/// Queues a signal and a wait, without a kernel. The stream stores `value` in `own`, unless that is
/// null, behind a fence of system scope. It then waits until each of `awaited` has reached `value`,
/// modulo 2^32, and fences again.
void signal(std::uint32_t* own, std::span<std::uint32_t* const> awaited, std::uint32_t value,
            Stream stream);

}  // namespace fp8comm::detail::gpu
