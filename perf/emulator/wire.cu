#include <algorithm>

#include "perf/emulator/wire.hpp"

namespace fp8comm::emulator {
namespace {

using Nanoseconds = unsigned long long;

// As with NCCL's own kernel, a block needs nearly all of an SM's registers, and this shared memory.
constexpr int kThreads = 1024;
constexpr int kSharedBytes = 96 << 10;
constexpr int kWarp = 32;
/// A block's first warp keeps the time.
constexpr int kCopyingWarps = kThreads / kWarp - 1;
constexpr int kVectorsALane = 10;
/// What a warp copies in one turn.
constexpr int kPieceBytes = kWarp * kVectorsALane * sizeof(uint4);

struct Job {
  Copies copies[kMostCopies];
  std::uint32_t pieces_through[kMostCopies];  ///< Of each entry of `copies` and those before it.
  std::uint32_t pieces;
  std::uint32_t turns;
  Nanoseconds latency;
  // Of one block's turn.
  Nanoseconds on_channel;
  Nanoseconds on_link[kLinks];
};

/// Up to when each link is booked.
__device__ Nanoseconds booked_until[kLinks];

__host__ __device__ std::int64_t ceil_div(std::int64_t a, std::int64_t b) {
  return (a + b - 1) / b;
}

__device__ Nanoseconds now() {
  Nanoseconds time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ void wait_until(Nanoseconds time) {
  while (now() < time) {
  }
}

/// Returns the end of a turn that can start at `ready`.
__device__ Nanoseconds book_turn(const Job& job, Nanoseconds ready) {
  Nanoseconds end = ready + job.on_channel;
  for (int link = 0; link < kLinks; ++link) {
    if (job.on_link[link] == 0) continue;
    atomicMax(&booked_until[link], ready);
    end = max(end, atomicAdd(&booked_until[link], job.on_link[link]) + job.on_link[link]);
  }
  return end;
}

/// Volatile, so that it happens even where nothing is stored.
__device__ uint4 load(const uint4* from) {
  uint4 value;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from));
  return value;
}

__device__ void copy_by_warp(const std::byte* from, std::byte* to, int bytes) {
  const int lane = threadIdx.x % kWarp;
  const auto bits = reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to);
  const int vectors = bits % sizeof(uint4) == 0 ? bytes / sizeof(uint4) : 0;
  uint4 values[kVectorsALane] = {};
#pragma unroll
  for (int i = 0; i < kVectorsALane; ++i) {
    const int at = lane + i * kWarp;
    if (at < vectors) values[i] = load(reinterpret_cast<const uint4*>(from) + at);
  }
  if (to == nullptr) return;
#pragma unroll
  for (int i = 0; i < kVectorsALane; ++i) {
    const int at = lane + i * kWarp;
    if (at < vectors) reinterpret_cast<uint4*>(to)[at] = values[i];
  }
  for (int at = vectors * sizeof(uint4) + lane; at < bytes; at += kWarp) to[at] = from[at];
}

__device__ void copy_piece(const Job& job, std::uint32_t piece) {
  int entry = 0;
  while (piece >= job.pieces_through[entry]) ++entry;
  if (entry > 0) piece -= job.pieces_through[entry - 1];
  const Copies& copies = job.copies[entry];
  const auto pieces_a_message = static_cast<std::uint32_t>(ceil_div(copies.bytes, kPieceBytes));
  const std::int64_t message = piece / pieces_a_message;
  const std::int64_t offset = std::int64_t{piece % pieces_a_message} * kPieceBytes;
  copy_by_warp(copies.from + message * copies.from_step + offset,
               copies.to == nullptr ? nullptr : copies.to + message * copies.to_step + offset,
               std::min(copies.bytes - offset, std::int64_t{kPieceBytes}));
}

// A turn is booked from the planned end of the last, so that small delays do not add up.
__global__ void __launch_bounds__(kThreads, 1) emulated_transfer(const __grid_constant__ Job job) {
  const std::uint32_t warp = threadIdx.x / kWarp;
  if (warp == 0) {
    Nanoseconds ready = now() + job.latency;
    for (std::uint32_t turn = 0; turn < job.turns; ++turn) {
      if (threadIdx.x == 0) {
        wait_until(ready);
        ready = book_turn(job, ready);
      }
      __syncwarp();
      __barrier_sync(0);
    }
    if (threadIdx.x == 0) wait_until(ready);
    return;
  }
  for (std::uint32_t turn = 0; turn < job.turns; ++turn) {
    const std::uint32_t piece = (turn * kCopyingWarps + warp - 1) * gridDim.x + blockIdx.x;
    if (piece < job.pieces) copy_piece(job, piece);
    __barrier_sync(0);
  }
}

}  // namespace

cudaError_t launch_transfer(std::span<const Copies> copies, const Cost& cost, cudaStream_t stream) {
  if (copies.size() > kMostCopies) return cudaErrorInvalidValue;
  static const cudaError_t prepared = cudaFuncSetAttribute(
      emulated_transfer, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  if (prepared != cudaSuccess) return prepared;

  Job job{};
  for (std::size_t entry = 0; entry < copies.size(); ++entry) {
    job.copies[entry] = copies[entry];
    job.pieces += copies[entry].count * ceil_div(copies[entry].bytes, kPieceBytes);
    job.pieces_through[entry] = job.pieces;
  }
  job.turns = std::max<std::int64_t>(1, ceil_div(job.pieces, cost.channels * kCopyingWarps));
  job.latency = cost.latency_ns;
  job.on_channel = ceil_div(cost.channel_ns, job.turns);
  for (int link = 0; link < kLinks; ++link)
    job.on_link[link] = ceil_div(cost.link_ns[link], job.turns * cost.channels);
  emulated_transfer<<<cost.channels, kThreads, kSharedBytes, stream>>>(job);
  return cudaGetLastError();
}

}  // namespace fp8comm::emulator
