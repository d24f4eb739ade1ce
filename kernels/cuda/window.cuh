#pragma once

#include "kernels/cuda/tasks.hpp"

// A window passes through shared memory, where each thread has a line. Warps move spans between
// lines and device memory in aligned 16-byte chunks, whatever the pointers. In between, a thread
// has its span to itself and aligned, so that casts need no care for shape or alignment.

namespace fp8comm::detail::cuda {

constexpr int kChunk = 16;
constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;
constexpr int kSpanChunks = kSpanBytes / kChunk;
/// The spare chunk takes a misaligned span's end, and puts neighbours' lines in different banks.
constexpr int kLineChunks = kSpanChunks + 1;
/// As many as Hopper's shared memory holds.
constexpr int kBlocksPerSm =
#if __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
    6;
#else
    2;
#endif

struct Shared {
  uint4 lines[kThreads * kLineChunks];
  alignas(Piece) std::uint64_t piece[sizeof(Piece) / sizeof(std::uint64_t)];
};

/// Finds the piece that holds this block's task, and copies it to shared memory.
__device__ __forceinline__ const Piece& fetch_piece(const Grid& grid, Shared& shared) {
  const Piece* pieces = grid.uploaded != nullptr ? grid.uploaded : grid.pieces.data();
  std::uint32_t first = 0;
  for (std::uint32_t end = grid.piece_count; end - first > 1;) {
    const std::uint32_t middle = (first + end) / 2;
    (pieces[middle].first_task <= blockIdx.x ? first : end) = middle;
  }
  if (threadIdx.x < sizeof(Piece) / sizeof(std::uint64_t)) {
    shared.piece[threadIdx.x] = reinterpret_cast<const std::uint64_t*>(pieces + first)[threadIdx.x];
  }
  __syncthreads();
  return *reinterpret_cast<const Piece*>(shared.piece);
}

/// A thread's span, located in memory.
struct Span {
  __device__ __forceinline__ Span(const Piece& piece, const Tasks& tasks, int window)
      : place(tasks.place(blockIdx.x - piece.first_task, window, static_cast<int>(threadIdx.x))) {
    if (!place.exists) return;
    Index at = row_start(piece.extent, place.row);
    at[kColumnAxis] = place.column;
    const std::int64_t left = piece.extent[kColumnAxis] - place.column;
    count = left < tasks.length() ? static_cast<int>(left) : tasks.length();
    strided = piece.strided + dot(at, piece.strides) * width_of(piece.element);
    codes = piece.codes + place.row * piece.extent[kColumnAxis] + place.column;

    const Index groups = group_at(at, piece.scaling);
    group = dot(groups, dense_strides(group_counts(piece.extent, piece.scaling)));
    amax = piece.amax + dot(groups, piece.amax_strides);
    const bool unbounded = group_extent(piece.scaling)[kColumnAxis] == kUnbounded;
    starts_group = (unbounded ? place.column : place.column % kBlock) == 0 &&
                   (piece.scaling != Scaling::tensor || place.row == 0) &&
                   (piece.scaling != Scaling::tile || at[kRowAxis] % kBlock == 0);
  }

  Place place;
  int count = 0;
  std::byte* strided = nullptr;
  std::byte* codes = nullptr;
  // Of its first scale group.
  std::int64_t group = 0;
  std::uint32_t* amax = nullptr;
  bool starts_group = false;
};

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarp); }

__device__ __forceinline__ int misalignment(const std::byte* pointer) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(pointer) % kChunk);
}

__device__ __forceinline__ std::byte* from_lane(const std::byte* pointer, int source) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): shuffles move integers.
  return reinterpret_cast<std::byte*>(
      __shfl_sync(kAllLanes, reinterpret_cast<unsigned long long>(pointer), source));
}

/// Moves a line's bytes down by `shift`, which is under a chunk.
template <int kChunks>
__device__ __forceinline__ void slide(uint4* line, int shift) {
  uint4 low = line[0];
#pragma unroll 4
  for (int i = 0; i < kChunks; ++i) {
    const uint4 high = line[i + 1];
    std::uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int j = 0; j < 6; ++j) words[j] = (shift & 8) != 0 ? words[j + 2] : words[j];
#pragma unroll
    for (int j = 0; j < 5; ++j) words[j] = (shift & 4) != 0 ? words[j + 1] : words[j];
    const auto word = [&](int j) { return __funnelshift_r(words[j], words[j + 1], 8 * shift); };
    line[i] = {word(0), word(1), word(2), word(3)};
    low = high;
  }
}

/// Starts to copy the first `bytes` of an aligned chunk, and zeroes the rest.
__device__ __forceinline__ void fetch_chunk(uint4* to, const std::byte* from, int bytes) {
  if (bytes <= 0) {
    *to = {};
    return;
  }
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   static_cast<std::uint32_t>(__cvta_generic_to_shared(to))),
               "l"(from), "r"(bytes < kChunk ? bytes : kChunk)
               : "memory");
}

/// By a whole warp: starts to fill each thread's `line` from its own pointer, then with zeros.
template <int kChunks>
__device__ __forceinline__ void start_load(uint4* line, const std::byte* from, int bytes) {
  const std::byte* base = from - misalignment(from);
  const int end = bytes == 0 ? 0 : bytes + misalignment(from);
  const int chunk = lane() % kChunks;
  __syncwarp();
#pragma unroll
  for (int first = 0; first < kWarp; first += kWarp / kChunks) {
    const int owner = first + lane() / kChunks;
    fetch_chunk(line + (owner - lane()) * kLineChunks + chunk,
                from_lane(base, owner) + chunk * kChunk,
                __shfl_sync(kAllLanes, end, owner) - chunk * kChunk);
  }
  if (base != from) fetch_chunk(line + kChunks, base + kChunks * kChunk, end - kChunks * kChunk);
}

template <int kChunks>
__device__ __forceinline__ void finish_load(uint4* line, const std::byte* from) {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncwarp();
  if (misalignment(from) != 0) slide<kChunks>(line, misalignment(from));
}

/// By a whole warp: writes the start of each thread's `line` to its own pointer, and nothing more.
template <int kChunks>
__device__ __forceinline__ void store(uint4* line, std::byte* to, int bytes) {
  const int head = min(bytes, (kChunk - misalignment(to)) % kChunk);
  const int body = (bytes - head) & -kChunk;
  __syncwarp();
  // Half of the lanes take a span's ragged head, a byte each, and half take its tail.
  for (unsigned ragged = __ballot_sync(kAllLanes, body != bytes); ragged != 0;
       ragged &= ragged - 1) {
    const int owner = __ffs(static_cast<int>(ragged)) - 1;
    const int ends = __shfl_sync(kAllLanes, head | (head + body) << 8 | bytes << 20, owner);
    const int at = lane() < kChunk ? lane() : (ends >> 8 & 0xFFF) + lane() - kChunk;
    std::byte* target = from_lane(to, owner) + at;
    if (at < (lane() < kChunk ? ends & 0xFF : ends >> 20)) {
      __stwb(reinterpret_cast<unsigned char*>(target),
             reinterpret_cast<const unsigned char*>(line + (owner - lane()) * kLineChunks)[at]);
    }
  }
  __syncwarp();
  if (head != 0) slide<kChunks>(line, head);
  __syncwarp();
  const int chunk = lane() % kChunks;
#pragma unroll
  for (int first = 0; first < kWarp; first += kWarp / kChunks) {
    const int owner = first + lane() / kChunks;
    auto* target = reinterpret_cast<uint4*>(from_lane(to + head, owner)) + chunk;
    if (chunk * kChunk < __shfl_sync(kAllLanes, body, owner)) {
      __stwb(target, line[(owner - lane()) * kLineChunks + chunk]);
    }
  }
}

}  // namespace fp8comm::detail::cuda
