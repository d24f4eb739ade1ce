#pragma once

#include "kernels/cuda/span_buffer.cuh"

// Moves spans between device memory and shared memory. A whole warp does so together, in aligned
// packets, whatever the pointers. In between, each thread has its span to itself and aligned, so
// that the casts need no care for shape or alignment.

namespace fp8comm::detail::cuda {

constexpr int kSector = 32;

constexpr unsigned kAllLanes = 0xFFFFFFFF;
/// It caps the registers of a thread. A tighter cap makes them spill, which costs more than it
/// gains.
constexpr int kBlocksPerSm = 4;

/// Tells the compiler that a pointer leads to global memory. It cannot know that of a pointer in a
/// Job, and generic accesses are slower.
template <class T>
__device__ __forceinline__ T& in_device_memory(T* pointer) {
  __builtin_assume(__isGlobal(pointer) != 0);
  return *pointer;
}

// Predicated stores. Given an `if`, the compiler moves the loads that feed a store behind a branch,
// and then cannot overlap the iterations of a loop.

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

__device__ __forceinline__ SpanBuffer buffer_of(int owner) {
  return SpanBuffer(threadIdx.x / kWarp * kWarp + owner);
}

/// Room for the end of a misaligned span, which does not fit its buffer.
__device__ __forceinline__ uint4& spare_packet() {
  __shared__ uint4 packets[kThreads];
  return packets[threadIdx.x];
}

/// A span in device memory, as the thread that owns it describes it to the lanes that move it. Each
/// use gives the two integers its own meaning.
struct alignas(kPacket) SpanAddress {
  std::byte* pointer;
  int first;
  int second;
};

/// A whole warp calls it, and gets the spans of all its lanes. Loading one is faster than three
/// shuffles.
__device__ __forceinline__ const SpanAddress* share_with_warp(const SpanAddress& span) {
  __shared__ SpanAddress spans[kThreads];
  __syncwarp();
  spans[threadIdx.x] = span;
  __syncwarp();
  return spans + threadIdx.x / kWarp * kWarp;
}

__device__ __forceinline__ int misalignment(const std::byte* pointer) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(pointer) % kPacket);
}

/// The 16 bytes from `shift` on, modulo 16, of two neighbouring packets.
__device__ __forceinline__ uint4 shift_across(uint4 low, uint4 high, int shift) {
  std::uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (shift & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (shift & 4) != 0 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * shift); };
  return {word(0), word(1), word(2), word(3)};
}

/// Starts to copy the first `bytes` of an aligned packet, and zeroes the rest.
__device__ __forceinline__ void fetch_packet(uint4& to, const std::byte* from, int bytes) {
  if (bytes <= 0) {
    to = {};
    return;
  }
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   static_cast<std::uint32_t>(__cvta_generic_to_shared(&to))),
               "l"(from), "r"(bytes < kPacket ? bytes : kPacket)
               : "memory");
}

/// A whole warp constructs it, which starts to fill the last `kPackets` of each thread's buffer
/// with `bytes` from that thread's pointer, and then with zeros. finish() waits for them. Nothing
/// at or beyond `limit` is read.
template <int kPackets>
class WarpLoad {
 public:
  __device__ __forceinline__ WarpLoad(std::byte* from, int bytes, const std::byte* limit)
      : base_(from - misalignment(from)),
        shift_(misalignment(from)),
        end_(bytes == 0 ? 0 : shift_ + bytes),
        fetched_(base_ + round_up(end_, kPacket) > limit ? end_ & -kPacket : end_) {
    const SpanAddress* spans = share_with_warp({base_, fetched_});
    const int packet = lane() % kPackets;
#pragma unroll
    for (int first = 0; first < kWarp; first += kWarp / kPackets) {
      const int owner = first + lane() / kPackets;
      const SpanAddress span = spans[owner];
      fetch_packet(buffer_of(owner)[kFirst + packet], span.pointer + packet * kPacket,
                   span.first - packet * kPacket);
    }
    if (shift_ != 0)
      fetch_packet(spare_packet(), base_ + kPackets * kPacket, fetched_ - kPackets * kPacket);
  }

  __device__ __forceinline__ void finish() const {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
    const SpanBuffer buffer(threadIdx.x);
    const auto packet = [&](int i) -> uint4& {
      return i < kPackets ? buffer[kFirst + i] : spare_packet();
    };
    if (fetched_ != end_) {
      auto* last = reinterpret_cast<std::byte*>(&packet(fetched_ / kPacket));
      for (int i = max(fetched_, shift_); i < end_; ++i)
        last[i % kPacket] = in_device_memory(base_ + i);
    }
    if (shift_ == 0) return;
    uint4 low = packet(0);
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      const uint4 high = packet(i + 1);
      packet(i) = shift_across(low, high, shift_);
      low = high;
    }
  }

 private:
  static constexpr int kFirst = kSpanPackets - kPackets;

  std::byte* base_;
  int shift_;
  int end_;
  int fetched_;  ///< Less than `end_` where the last packet would cross the limit.
};

/// A whole warp calls it. It writes each buffer's bytes below `lead`, and from `tail` to `bytes`,
/// one byte for each lane. Each of the two ranges is shorter than a sector.
__device__ __forceinline__ void store_ends(std::byte* to, int lead, int tail, int bytes) {
  const auto store_some = [&](const SpanAddress* spans, int owner) {
    const SpanAddress span = spans[owner];
    const int at = lane() < (span.first & 0xFF) ? lane() : lane() + (span.first >> 8);
    const std::byte value = buffer_of(owner).byte(at & (kSpanBytes - 1));
    store_if(at < span.second, span.pointer + at, value);
  };
  // An iteration moves up to 32 bytes of each span, so the two ranges may need a second.
  while (unsigned ragged = __ballot_sync(kAllLanes, lead > 0 || tail < bytes)) {
    const SpanAddress* spans = share_with_warp({to, lead | (tail - lead) << 8, bytes});
    if (__popc(ragged) > kWarp / 4) {
#pragma unroll 8
      for (int owner = 0; owner < kWarp; ++owner) store_some(spans, owner);
    } else {
      for (; ragged != 0; ragged &= ragged - 1)
        store_some(spans, __ffs(static_cast<int>(ragged)) - 1);
    }
    tail += kWarp - lead;
    lead = 0;
  }
}

/// A whole warp calls it. It writes the first `bytes` of each thread's buffer to that thread's
/// pointer.
///
/// Writing part of a sector is slow. So a span's body is whole sectors, and runs on into the next
/// lane's span where that follows in memory. Only the two ends of such a run are written bytewise.
/// Spans that never fill `kPackets` cannot run on, and are better off with a `unit` of one packet.
template <int kPackets>
__device__ __forceinline__ void warp_store(std::byte* to, int bytes, int unit = kSector) {
  const auto address = reinterpret_cast<unsigned long long>(to);
  const int head = min(bytes, static_cast<int>(-address & (unit - 1)));
  const bool follows = __shfl_down_sync(kAllLanes, address, 1) == address + kPackets * kPacket;
  const bool next_has_head = __shfl_down_sync(kAllLanes, bytes, 1) >= head;
  const bool runs_on = follows && next_has_head && bytes == kPackets * kPacket;
  const bool run_into = (__ballot_sync(kAllLanes, runs_on) << 1 >> lane() & 1) != 0;
  const int body = runs_on ? bytes : (bytes - head) & -unit;
  const SpanAddress* spans = share_with_warp({to + head, head, body});

  const int packet = lane() % kPackets;
  const auto store_bodies = [&](auto fetch) {
#pragma unroll 4
    for (int first = 0; first < kWarp; first += kWarp / kPackets) {
      const int owner = first + lane() / kPackets;
      const SpanAddress span = spans[owner];
      store_if(packet * kPacket < span.second, span.pointer + packet * kPacket,
               fetch(owner, span.first));
    }
  };
  if (__all_sync(kAllLanes, head == 0)) {
    store_bodies([&](int owner, int /*skip*/) { return buffer_of(owner)[packet]; });
  } else {
    store_bodies([&](int owner, unsigned skip) {
      const auto at = [&](unsigned i) {
        return buffer_of((owner + i / kPackets) % kWarp)[i % kPackets];
      };
      return shift_across(at(packet + skip / kPacket), at(packet + (skip + kPacket - 1) / kPacket),
                          skip);
    });
  }
  store_ends(to, run_into ? 0 : head, head + body, bytes);
}

}  // namespace fp8comm::detail::cuda
