#pragma once

#include "kernels/cuda/line.cuh"

// A window passes through shared memory, where each thread has a line. Warps move spans between
// lines and device memory in aligned chunks, whatever the pointers. In between, a thread has its
// span to itself and aligned, so that casts need no care for shape or alignment.

namespace fp8comm::detail::cuda {

constexpr int kSector = 32;

constexpr unsigned kAllLanes = 0xFFFFFFFF;
/// It caps the registers. A tighter cap makes them spill, which costs more than it gains.
constexpr int kBlocksPerSm = 4;

/// The compiler cannot tell where a pointer from a Job leads, and generic accesses are slower.
template <class T>
__device__ __forceinline__ T& in_device_memory(T* pointer) {
  __builtin_assume(__isGlobal(pointer) != 0);
  return *pointer;
}

// Given an `if`, the compiler moves the loads that feed a store behind a branch, and then runs the
// turns of a loop one after another.

__device__ __forceinline__ void store_if(bool wanted, std::byte* to, std::byte value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.u8 [%1], %2; }" ::"r"(int{wanted}),
      "l"(to), "r"(static_cast<unsigned>(value)));
}

__device__ __forceinline__ void store_if(bool wanted, std::byte* to, uint4 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          int{wanted}),
      "l"(to), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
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

/// A span in device memory, as its owner describes it to the lanes that move it.
struct alignas(kChunk) Route {
  std::byte* pointer;
  int first;
  int second;
};

/// By a whole warp: returns its lanes' routes, which one load fetches faster than three shuffles.
__device__ __forceinline__ const Route* share(const Route& route) {
  __shared__ Route routes[kThreads];
  __syncwarp();
  routes[threadIdx.x] = route;
  __syncwarp();
  return routes + threadIdx.x / kWarp * kWarp;
}

__device__ __forceinline__ int misalignment(const std::byte* pointer) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(pointer) % kChunk);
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

/// By a whole warp: fills the last `kChunks` of each thread's line from its own pointer, and then
/// with zeros. Nothing from `limit` on is touched.
template <int kChunks>
class Load {
 public:
  __device__ __forceinline__ Load(std::byte* from, int bytes, const std::byte* limit)
      : base_(from - misalignment(from)),
        shift_(misalignment(from)),
        end_(bytes == 0 ? 0 : shift_ + bytes),
        fetched_(base_ + round_up(end_, kChunk) > limit ? end_ & -kChunk : end_) {
    const Route* routes = share({base_, fetched_});
    const int chunk = lane() % kChunks;
#pragma unroll
    for (int first = 0; first < kWarp; first += kWarp / kChunks) {
      const int owner = first + lane() / kChunks;
      const Route route = routes[owner];
      fetch_chunk(line_of(owner)[kFirst + chunk], route.pointer + chunk * kChunk,
                  route.first - chunk * kChunk);
    }
    if (shift_ != 0)
      fetch_chunk(spare_chunk(), base_ + kChunks * kChunk, fetched_ - kChunks * kChunk);
  }

  __device__ __forceinline__ void finish() const {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
    const Line line(threadIdx.x);
    const auto chunk = [&](int i) -> uint4& {
      return i < kChunks ? line[kFirst + i] : spare_chunk();
    };
    if (fetched_ != end_) {
      auto* last = reinterpret_cast<std::byte*>(&chunk(fetched_ / kChunk));
      for (int i = max(fetched_, shift_); i < end_; ++i)
        last[i % kChunk] = in_device_memory(base_ + i);
    }
    if (shift_ == 0) return;
    uint4 low = chunk(0);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint4 high = chunk(i + 1);
      chunk(i) = straddle(low, high, shift_);
      low = high;
    }
  }

 private:
  static constexpr int kFirst = kSpanChunks - kChunks;

  std::byte* base_;
  int shift_;
  int end_;
  int fetched_;  ///< Less than `end_` where the last chunk would cross the limit.
};

/// By a whole warp: writes each line's bytes below `lead`, and from `tail` to `bytes`, a byte a
/// lane. Each range is under a sector.
__device__ __forceinline__ void store_ends(std::byte* to, int lead, int tail, int bytes) {
  const auto store_some = [&](const Route* routes, int owner) {
    const Route route = routes[owner];
    const int at = lane() < (route.first & 0xFF) ? lane() : lane() + (route.first >> 8);
    const std::byte value = line_of(owner).byte(at & (kSpanBytes - 1));
    store_if(at < route.second, route.pointer + at, value);
  };
  // A turn moves 32 bytes of a span, which is all of them if it is full.
  while (unsigned ragged = __ballot_sync(kAllLanes, lead > 0 || tail < bytes)) {
    const Route* routes = share({to, lead | (tail - lead) << 8, bytes});
    if (__popc(ragged) > kWarp / 4) {
#pragma unroll 8
      for (int owner = 0; owner < kWarp; ++owner) store_some(routes, owner);
    } else {
      for (; ragged != 0; ragged &= ragged - 1)
        store_some(routes, __ffs(static_cast<int>(ragged)) - 1);
    }
    tail += kWarp - lead;
    lead = 0;
  }
}

/// By a whole warp: writes the start of each thread's line to its own pointer, and nothing more.
///
/// Writing part of a sector is slow. So a span's body is whole sectors, and runs on into the next
/// lane's span where that follows in memory. Only the ends of such a run are ragged.
template <int kChunks>
__device__ __forceinline__ void store(std::byte* to, int bytes) {
  const auto address = reinterpret_cast<unsigned long long>(to);
  const int head = min(bytes, static_cast<int>(-address % kSector));
  const bool follows = __shfl_down_sync(kAllLanes, address, 1) == address + kChunks * kChunk;
  const bool next_has_head = __shfl_down_sync(kAllLanes, bytes, 1) >= head;
  const bool runs_on = follows && next_has_head && bytes == kChunks * kChunk;
  const bool run_into = (__ballot_sync(kAllLanes, runs_on) << 1 >> lane() & 1) != 0;
  const int body = runs_on ? bytes : (bytes - head) & -kSector;
  const Route* routes = share({to + head, head, body});

  const int chunk = lane() % kChunks;
  const auto store_bodies = [&](auto fetch) {
#pragma unroll 4
    for (int first = 0; first < kWarp; first += kWarp / kChunks) {
      const int owner = first + lane() / kChunks;
      const Route route = routes[owner];
      store_if(chunk * kChunk < route.second, route.pointer + chunk * kChunk,
               fetch(owner, route.first));
    }
  };
  if (__all_sync(kAllLanes, head == 0)) {
    store_bodies([&](int owner, int /*skip*/) { return line_of(owner)[chunk]; });
  } else {
    store_bodies([&](int owner, unsigned skip) {
      const auto at = [&](unsigned i) {
        return line_of((owner + i / kChunks) % kWarp)[i % kChunks];
      };
      return straddle(at(chunk + skip / kChunk), at(chunk + (skip + kChunk - 1) / kChunk), skip);
    });
  }
  store_ends(to, run_into ? 0 : head, head + body, bytes);
}

}  // namespace fp8comm::detail::cuda
