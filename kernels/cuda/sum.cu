#include "kernels/combine.hpp"
#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/span.cuh"
#include "kernels/cuda/window.cuh"

// A part is dense, so a thread takes vectors of eight neighbours wherever its rows end.

namespace fp8comm::detail::cuda {
namespace {

constexpr int kVector = 8;
constexpr int kStride = kSumThreads * kVector;
constexpr int kVectors = kSumTask / kStride;
constexpr int kCacheLine = 128;

struct Vector {
  float value[kVector];
};

/// The scale groups of a vector.
struct Groups {
  std::uint32_t first;
  /// How many of its elements are in that group. The rest are in the next, unless this is zero:
  /// then the vector leaves its row.
  int within;
};

__device__ __forceinline__ Groups groups_at(const Job& job, std::uint64_t at) {
  const Index& extent = job.piece.extent;
  std::uint64_t row = job.rows > 1 ? at / extent[kColumnAxis] : 0;
  const std::uint64_t column = at - row * extent[kColumnAxis];
  const std::uint64_t matrix = job.rows > extent[kRowAxis] ? row / extent[kRowAxis] : 0;
  row -= matrix * extent[kRowAxis];
  const std::uint64_t left =
      (((column >> job.group_columns_log) + 1) << job.group_columns_log) - column;
  const bool leaves = column + kVector > static_cast<std::uint64_t>(extent[kColumnAxis]);
  return {static_cast<std::uint32_t>(job.group_of(matrix, row, column)),
          leaves           ? 0
          : left < kVector ? static_cast<int>(left)
                           : kVector};
}

__device__ __forceinline__ float scale_at(const Job& job, const std::byte* scales,
                                          std::int64_t at) {
  if (at >= job.rows * job.piece.extent[kColumnAxis]) return 0;
  return read_scale(scales, job.piece.scaling, groups_at(job, at).first);
}

/// A thread's vectors of one task.
class Totals {
 public:
  __device__ __forceinline__ Totals(const SumJob& job, std::int64_t first)
      : job_(job), first_(first) {
    const std::int64_t left = job.rows * job.piece.extent[kColumnAxis] - first;
    left_ = left < kSumTask ? static_cast<int>(left) : kSumTask;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      groups_[v] = left_at(v) > 0 ? groups_at(job, at(v)) : Groups{0, kVector};
#pragma unroll
      for (float& value : totals_[v].value) value = -0.0F;
    }
  }

  template <bool kE5m2>
  __device__ __forceinline__ void add(const std::byte* message) {
    const std::byte* scales = &in_device_memory(message + job_.scales);
    const auto* from = reinterpret_cast<const uint2*>(message + job_.codes + first_);
    const Scaling scaling = job_.piece.scaling;
    uint2 codes[kVectors];
    float first[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      // A message's padding covers a short last vector.
      codes[v] = left_at(v) > 0 ? in_device_memory(from + v * kSumThreads) : uint2{};
      first[v] = left_at(v) > 0 ? read_scale(scales, scaling, groups_[v].first) : 0;
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const auto add_scaled = [&](auto scale) {
#pragma unroll
        for (int i = 0; i < kVector; i += 2) {
          const float2 both = from_codes<kE5m2>((i < 4 ? codes[v].x : codes[v].y) >> (i % 4 * 8));
          totals_[v].value[i] += both.x * scale(i);
          totals_[v].value[i + 1] += both.y * scale(i + 1);
        }
      };
      const int within = groups_[v].within;
      if (within == kVector) {
        add_scaled([&](int) { return first[v]; });
      } else if (within > 0) {
        const float next = read_scale(scales, scaling, groups_[v].first + 1);
        add_scaled([&](int i) { return i < within ? first[v] : next; });
      } else {
        float each[kVector] = {};
#pragma unroll 1
        for (int i = 0; i < kVector; ++i) {  // A queue, since an index would put it in memory.
#pragma unroll
          for (int j = 1; j < kVector; ++j) each[j - 1] = each[j];
          each[kVector - 1] = scale_at(job_, scales, at(v) + i);
        }
        add_scaled([&](int i) { return each[i]; });
      }
    }
  }

  template <class Wide>
  __device__ __forceinline__ void add_own() {
    using Block = Words<kVector * sizeof(typename Wide::Storage)>;
    const auto* from = reinterpret_cast<const typename Wide::Storage*>(job_.own) + first_;
    if (!is_plain(from)) {
      return each([&](float& total, int offset) {
        if (offset < left_) total += Wide::load(in_device_memory(from + offset));
      });
    }
    Block blocks[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      blocks[v] = in_device_memory(reinterpret_cast<const Block*>(from + v * kStride));
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kVector; i += 2) {
        const float2 both = get_pair<Wide>(blocks[v], i / 2);
        totals_[v].value[i] += both.x;
        totals_[v].value[i + 1] += both.y;
      }
    }
  }

  __device__ __forceinline__ void divide(float divisor) {
    each([&](float& total, int) { total /= divisor; });
  }

  template <class Wide>
  __device__ __forceinline__ void store() {
    using Block = Words<kVector * sizeof(typename Wide::Storage)>;
    auto* to = reinterpret_cast<typename Wide::Storage*>(job_.piece.strided) + first_;
    if (!is_plain(to)) {
      return each([&](float total, int offset) {
        if (offset < left_) in_device_memory(to + offset) = Wide::store(total);
      });
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      Block block;
#pragma unroll
      for (int i = 0; i < kVector; i += 2) {
        set_pair<Wide>(block, i / 2, {totals_[v].value[i], totals_[v].value[i + 1]});
      }
      in_device_memory(reinterpret_cast<Block*>(to + v * kStride)) = block;
    }
  }

  /// A group is the vectors of neighbouring lanes. What lies beyond the part is zero.
  template <bool kE5m2>
  __device__ __forceinline__ void requantize() {
    const Piece& piece = job_.piece;
    const int lanes = (piece.scaling == Scaling::mx ? kMxBlock : kBlock) / kVector;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      std::uint32_t amax = 0;
#pragma unroll
      for (const float value : totals_[v].value) amax = max(amax, magnitude_of(value));
      for (int step = 1; step < lanes; step *= 2)
        amax = max(amax, __shfl_xor_sync(kAllLanes, amax, step));
      if (left_at(v) <= 0) continue;
      const float scale = make_scale(piece, amax, groups_[v].first, lane() % lanes == 0);
#pragma unroll
      for (float& value : totals_[v].value) value *= scale;
      if (piece.stochastic) {
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          totals_[v].value[i] =
              dither(totals_[v].value[i], piece.draw + at(v) + i, fp8_format(kE5m2));
        }
      }
      const auto pair = [&](int i) {
        return to_codes<kE5m2>({totals_[v].value[i], totals_[v].value[i + 1]});
      };
      const uint2 codes = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
      std::byte* to = &in_device_memory(piece.codes + at(v));
      if (left_at(v) >= kVector) {
        *reinterpret_cast<uint2*>(to) = codes;
        continue;
      }
      const std::uint64_t all = std::uint64_t{codes.y} << 32 | codes.x;
      for (int i = 0; i < left_at(v); ++i) to[i] = static_cast<std::byte>(all >> 8 * i);
    }
  }

 private:
  [[nodiscard]] __device__ std::int64_t at(int v) const { return first_ + v * kStride; }
  [[nodiscard]] __device__ int left_at(int v) const { return left_ - v * kStride; }

  /// Whether all vectors are whole, and aligned at `wide`.
  [[nodiscard]] __device__ bool is_plain(const void* wide) const {
    return left_at(kVectors - 1) >= kVector && reinterpret_cast<std::uintptr_t>(wide) % kChunk == 0;
  }

  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kVectors * kVector; ++i) {
      visit(totals_[i / kVector].value[i % kVector], i / kVector * kStride + i % kVector);
    }
  }

  const SumJob& job_;
  std::int64_t first_;
  int left_;
  Groups groups_[kVectors];
  Vector totals_[kVectors];
};

/// Terms are added one after another, so all are first sent on their way to the L2 cache.
__device__ __forceinline__ void prefetch(const SumJob& job, std::span<const Term> terms,
                                         std::int64_t first) {
  constexpr int kLines = kSumTask / kCacheLine;
  const std::int64_t at = first + threadIdx.x % kLines * kCacheLine;
  if (at + kCacheLine > job.rows * job.piece.extent[kColumnAxis]) return;
  for (unsigned term = threadIdx.x / kLines; term < terms.size(); term += kSumThreads / kLines) {
    const std::byte* message = terms[term].message;
    const int width = message != nullptr ? 1 : width_of(element_of(job.own_dtype));
    const std::byte* from = (message != nullptr ? message + job.codes : job.own) + at * width;
    for (int line = 0; line < width; ++line) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(from + line * kCacheLine));
    }
  }
}

__global__ void __launch_bounds__(kSumThreads, 5) sum(const __grid_constant__ SumGrid grid) {
  const SumJob& job = fetch_job(grid.jobs);
  const Piece& piece = job.piece;
  const std::span terms(grid.terms.data(), grid.terms.count);
  const std::int64_t task = blockIdx.x - job.first_task;
  prefetch(job, terms, task * kSumTask);
  bool foreign = false;
  for (unsigned term = lane(); term < terms.size(); term += kWarp) {
    foreign |= is_foreign(job, terms[term], grid.frame, task == 0 && threadIdx.x < kWarp);
  }
  if (piece.codes != nullptr && task == 0 && threadIdx.x < kWireAlignment) {
    frame_piece(piece, grid.frame, static_cast<int>(threadIdx.x));
  }

  Totals totals(job, task * kSumTask + threadIdx.x * kVector);
  const bool e5m2 = piece.e5m2;
#pragma unroll 1
  for (const Term& term : terms) {
    if (term.message == nullptr) {
      visit_wide(element_of(job.own_dtype), [&](auto wide) { totals.add_own<decltype(wide)>(); });
    } else {
      e5m2 ? totals.add<true>(term.message) : totals.add<false>(term.message);
    }
  }
  foreign = __any_sync(kAllLanes, foreign);
  if (foreign || grid.divisor > 1) totals.divide(foreign ? float_of(kNanBits) : grid.divisor);

  if (piece.codes == nullptr) {
    visit_wide(piece.element, [&](auto wide) { totals.store<decltype(wide)>(); });
  } else {
    e5m2 ? totals.requantize<true>() : totals.requantize<false>();
  }
}

__global__ void __launch_bounds__(kSumThreads, 6) combine(const __grid_constant__ SumGrid grid) {
  constexpr int kAtOnce = 8;
  const SumJob& job = fetch_job(grid.jobs);
  const Terms terms{{grid.terms.data(), grid.terms.count}, grid.op, grid.divisor};
  const std::int64_t first = std::int64_t{blockIdx.x - job.first_task} * kSumTask + threadIdx.x;
  visit_plain(job.own_dtype, [&](const auto& type) {
#pragma unroll 1
    for (int at = 0; at < kSumTask; at += kAtOnce * kSumThreads) {
      combine_some<kAtOnce>(type, job, job.piece, terms, first + at, kSumThreads);
    }
  });
}

}  // namespace

const void* sum_kernel() { return reinterpret_cast<const void*>(&sum); }

const void* combine_kernel() { return reinterpret_cast<const void*>(&combine); }

}  // namespace fp8comm::detail::cuda
