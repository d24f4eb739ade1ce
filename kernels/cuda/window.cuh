#pragma once

#include "kernels/cuda/line.cuh"

// A window passes through shared memory, where each thread has a line. Warps move spans between
// lines and device memory in aligned chunks, whatever the pointers. In between, a thread has its
// span to itself and aligned, so that casts need no care for shape or alignment.

namespace fp8comm::detail::cuda {

constexpr int kSector = 32;
constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;
/// It caps the registers. More blocks would fit, but they would spill.
constexpr int kBlocksPerSm = 4;

/// The compiler cannot tell where a pointer from a Job leads, and generic accesses are slower.
template <class T>
__device__ __forceinline__ T& in_device_memory(T* pointer) {
  __builtin_assume(__isGlobal(pointer) != 0);
  return *pointer;
}

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarp); }

__device__ __forceinline__ Line line_of(int owner) {
  return Line(threadIdx.x / kWarp * kWarp + owner);
}

/// Takes the end of a misaligned span, which overhangs its line.
__device__ __forceinline__ uint4& spare_chunk() {
  __shared__ uint4 chunks[kThreads];
  return chunks[threadIdx.x];
}

__device__ __forceinline__ int misalignment(const std::byte* pointer) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(pointer) % kChunk);
}

__device__ __forceinline__ std::byte* from_lane(const std::byte* pointer, int source) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): shuffles move integers.
  return reinterpret_cast<std::byte*>(
      __shfl_sync(kAllLanes, reinterpret_cast<unsigned long long>(pointer), source));
}

/// The 16 bytes from `shift` on, modulo 16, of two neighbouring chunks.
__device__ __forceinline__ uint4 straddle(uint4 low, uint4 high, int shift) {
  std::uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (shift & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (shift & 4) != 0 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * shift); };
  return {word(0), word(1), word(2), word(3)};
}

/// Starts to copy the first `bytes` of an aligned chunk, and zeroes the rest.
__device__ __forceinline__ void fetch_chunk(uint4& to, const std::byte* from, int bytes) {
  if (bytes <= 0) {
    to = {};
    return;
  }
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   static_cast<std::uint32_t>(__cvta_generic_to_shared(&to))),
               "l"(from), "r"(bytes < kChunk ? bytes : kChunk)
               : "memory");
}

/// By a whole warp: starts to fill the last chunks of each thread's line from its own pointer, and
/// then with zeros.
template <int kChunks>
__device__ __forceinline__ void start_load(const std::byte* from, int bytes) {
  const std::byte* base = from - misalignment(from);
  const int end = bytes == 0 ? 0 : bytes + misalignment(from);
  const int chunk = lane() % kChunks;
  __syncwarp();
#pragma unroll
  for (int first = 0; first < kWarp; first += kWarp / kChunks) {
    const int owner = first + lane() / kChunks;
    fetch_chunk(line_of(owner)[kSpanChunks - kChunks + chunk],
                from_lane(base, owner) + chunk * kChunk,
                __shfl_sync(kAllLanes, end, owner) - chunk * kChunk);
  }
  if (base != from) fetch_chunk(spare_chunk(), base + kChunks * kChunk, end - kChunks * kChunk);
}

template <int kChunks>
__device__ __forceinline__ void finish_load(const std::byte* from) {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncwarp();
  if (misalignment(from) == 0) return;
  const Line line(threadIdx.x);
  uint4 low = line[kSpanChunks - kChunks];
#pragma unroll
  for (int i = kSpanChunks - kChunks; i < kSpanChunks; ++i) {
    const uint4 high = i + 1 < kSpanChunks ? line[i + 1] : spare_chunk();
    line[i] = straddle(low, high, misalignment(from));
    low = high;
  }
}

/// By a whole warp: writes each line's bytes below `lead`, and from `tail` to `bytes`, a byte a
/// lane. Each range is under a sector.
__device__ __forceinline__ void store_ends(std::byte* to, int lead, int tail, int bytes) {
  const int ends = lead | tail << 8 | bytes << 20;
  for (unsigned ragged = __ballot_sync(kAllLanes, lead > 0 || tail < bytes); ragged != 0;) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {  // Several at once, to hide the shuffles' latency.
      const int owner = (31 - __clz(static_cast<int>(ragged))) & 31;
      const int theirs = __shfl_sync(kAllLanes, ragged != 0 ? ends : 0, owner);
      ragged &= ~(1U << owner);
      std::byte* target = from_lane(to, owner);
      const int at = (theirs >> 8 & 0xFFF) + lane();
      const std::byte first = line_of(owner).byte(lane());
      const std::byte last = line_of(owner).byte(at & (kSpanBytes - 1));
      if (lane() < (theirs & 0xFF)) in_device_memory(target + lane()) = first;
      if (at < theirs >> 20) in_device_memory(target + at) = last;
    }
  }
}

/// By a whole warp: writes the start of each thread's line to its own pointer, and nothing more.
///
/// Writing part of a sector is slow. So a span's body is whole sectors, and runs on into the next
/// lane's span where that follows in memory. Only the ends of such a run are ragged.
template <int kChunks>
__device__ __forceinline__ void store(std::byte* to, int bytes) {
  const int head = min(bytes, static_cast<int>(-reinterpret_cast<std::uintptr_t>(to) % kSector));
  const bool follows = from_lane(to, lane() + 1) == to + kChunks * kChunk;
  const bool next_has_head = __shfl_down_sync(kAllLanes, bytes, 1) >= head;
  const bool runs_on = follows && next_has_head && bytes == kChunks * kChunk && lane() < kWarp - 1;
  const bool run_into = (__ballot_sync(kAllLanes, runs_on) << 1 >> lane() & 1) != 0;
  const int body = runs_on ? bytes : (bytes - head) & -kSector;
  __syncwarp();

  const int chunk = lane() % kChunks;
  const auto store_bodies = [&](auto fetch) {
#pragma unroll 4
    for (int first = 0; first < kWarp; first += kWarp / kChunks) {
      const int owner = first + lane() / kChunks;
      auto* target = reinterpret_cast<uint4*>(from_lane(to + head, owner)) + chunk;
      const int theirs = __shfl_sync(kAllLanes, head | body << 8, owner);
      if (chunk * kChunk < theirs >> 8) in_device_memory(target) = fetch(owner, theirs & 0xFF);
    }
  };
  if (__all_sync(kAllLanes, head == 0)) {
    store_bodies([&](int owner, int /*skip*/) { return line_of(owner)[chunk]; });
  } else {
    store_bodies([&](int owner, unsigned skip) {
      const auto at = [&](unsigned i) { return line_of(owner + i / kChunks)[i % kChunks]; };
      return straddle(at(chunk + skip / kChunk), at(chunk + (skip + kChunk - 1) / kChunk), skip);
    });
  }
  store_ends(to, run_into ? 0 : head, head + body, bytes);
}

}  // namespace fp8comm::detail::cuda
