#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/span.cuh"
#include "kernels/cuda/warp_copy.cuh"
#include "kernels/overflow.hpp"

// The kernel that decodes, adds, and stores or quantizes the result. The terms are dense, so a
// thread takes vectors of 16 neighbouring elements, wherever the rows end.

namespace fp8comm::detail::cuda {
namespace {

constexpr int kVector = kSumVector;
constexpr int kStride = kSumThreads * kVector;
constexpr int kVectors = kSumTask / kStride;
/// Terms are added one after another, so this many are prefetched to the L2 cache. More would evict
/// each other.
constexpr int kTermsAhead = 2;

struct Vector {
  float value[kVector];
};

/// The elements from some place on that share a scale and a row, up to a vector's worth.
struct GroupRun {
  std::uint32_t group;
  int length;
  bool leaves_row;  ///< A vector from here crosses the end of the row.
};

__device__ __forceinline__ GroupRun group_run_at(const Job& job, std::uint64_t at) {
  const Index& extent = job.piece.extent;
  std::uint64_t column = at;
  std::uint64_t group = at >> job.group_columns_log;
  if (job.rows > 1) {
    const std::uint64_t row = at / extent[kColumnAxis];
    const std::uint64_t matrix = job.rows > extent[kRowAxis] ? row / extent[kRowAxis] : 0;
    column -= row * extent[kColumnAxis];
    group = job.group_of(matrix, row - matrix * extent[kRowAxis], column);
  }
  const auto clip = [](std::uint64_t count) {
    return count < kVector ? static_cast<int>(count) : kVector;
  };
  const int in_row = clip(extent[kColumnAxis] - column);
  const int in_group =
      clip((((column >> job.group_columns_log) + 1) << job.group_columns_log) - column);
  return {static_cast<std::uint32_t>(group), min(in_row, in_group), in_row < kVector};
}

/// The first `kRuns` runs of a vector. If it has fewer, the last is repeated. Three cover any whole
/// vector, unless rows are shorter than that.
template <int kRuns>
struct VectorRuns {
  VectorRuns() = default;

  /// `count` elements from `at` on exist.
  __device__ __forceinline__ VectorRuns(const Job& job, std::uint64_t at, int count) {
    GroupRun run = count > 0 ? group_run_at(job, at) : GroupRun{0, kVector, false};
    int covered = run.length;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (i > 0 && covered < min(count, kVector)) {
        run = run.leaves_row ? group_run_at(job, at + covered)
                             : GroupRun{run.group + 1, kVector, false};
        covered = min(covered + run.length, kVector);
      }
      group[i] = run.group;
      end[i] = covered;
    }
  }

  std::uint32_t group[kRuns];
  int end[kRuns];
};

/// Stores each lane's vector, of which the first `count` elements exist. Lanes that wrote their own
/// 64 bytes would send each cache line to the L2 cache in four requests.
__device__ __forceinline__ void store_by_warp(const Words<4 * kVector>& block, float* to,
                                              int count) {
  constexpr int kPackets = sizeof block / kPacket;
  __shared__ uint4 packets[kSumThreads * kPackets];
  const auto packet = [](int i) -> uint4& {
    return packets[threadIdx.x / kWarp * kWarp * kPackets + (i ^ (i / 8 % kPackets))];
  };
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kPackets; ++i) {
    const std::uint32_t* word = block.word + 4 * i;
    packet(lane() * kPackets + i) = {word[0], word[1], word[2], word[3]};
  }
  __syncwarp();
#pragma unroll
  for (int turn = 0; turn < kPackets; ++turn) {
    const int i = turn * kWarp + lane();
    store_if(4 * i < count, reinterpret_cast<std::byte*>(to + 4 * i), packet(i));
  }
}

/// The running totals of one thread. `kRegular` promises what is_regular() tests.
template <bool kRegular, bool kMayBePacked>
class Totals {
 public:
  /// A thread's share of one term, as it came from memory.
  struct Fetched {
    Words<kVector> codes[kVectors];
    std::uint32_t scale[kVectors];  ///< Of each vector's first run.
  };

  __device__ __forceinline__ Totals(const SumJob& job, std::int64_t first)
      : job_(job), first_(first), e8m0_(has_e8m0_scales(job.piece.scaling)) {
    const std::int64_t left = job.rows * job.piece.extent[kColumnAxis] - first;
    left_ = left < kSumTask ? static_cast<int>(left) : kSumTask;
    codes_ = job.codes + code_offset(0);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      runs_[v] = {job, static_cast<std::uint64_t>(at(v)), left_at(v)};
#pragma unroll
      for (float& value : totals_[v].value) value = -0.0F;
    }
  }

  /// `message` is null for a term that is not quantized.
  __device__ __forceinline__ void prefetch(const std::byte* message) const {
    if (message == nullptr) {
      const int width = element_bytes(element_of(job_.own_dtype));
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        prefetch_if(left_at(v) >= kVector, job_.own + at(v) * width);
      return;
    }
    // Requests for the one scale of a tensor would queue up at a single line.
    const bool has_many_scales = !has_one_group(job_.piece.scaling);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      prefetch_if(left_at(v) >= kVector, codes_in(message, v));
      prefetch_if(left_at(v) >= kVector && has_many_scales, scale_in(message, runs_[v].group[0]));
    }
  }

  /// It uses nothing that it loads, so that the thread need not wait for the loads.
  [[nodiscard]] __device__ __forceinline__ Fetched fetch(const std::byte* message) const {
    Fetched fetched{};
    if (message == nullptr) return fetched;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (left_at(v) <= 0) continue;
      // A short last vector runs on into the padding and the scales.
      const std::byte* codes = &in_device_memory(codes_in(message, v));
      if (bits() == 8) {
        fetched.codes[v] = *reinterpret_cast<const Words<kVector>*>(codes);
      } else {
#pragma unroll
        for (int i = 0; i < kVector / 4 - 1; ++i) {
          if (i < 2 || bits() > 4)
            fetched.codes[v].word[i] = reinterpret_cast<const std::uint32_t*>(codes)[i];
        }
      }
      fetched.scale[v] = load_scale(message, runs_[v].group[0]);
    }
    return fetched;
  }

  /// Adds a term's codes times their scales and `factor`.
  template <Format kFormat>
  __device__ __forceinline__ void add(const std::byte* message, const Fetched& fetched,
                                      float factor) {
    constexpr int kBits = format_row(kFormat).bits;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      Words<kVector> codes = fetched.codes[v];
      if (is_packed(kFormat) && has_gaps()) {
        const auto packed = pack_codes<kBits>(gather_codes(message + job_.codes, v));
        memcpy(codes.word, packed.word, sizeof packed.word);
      }
      const auto add_each = [&](auto term_of) {
#pragma unroll
        for (int i = 0; i < kVector; i += 2) {
          const float2 both = get_code_pair<kFormat, kBits>(codes, i / 2);
          totals_[v].value[i] += term_of(both.x, i);
          totals_[v].value[i + 1] += term_of(both.y, i + 1);
        }
      };
      const auto value_of = [&](std::uint32_t stored) {
        return factor * (e8m0_ ? mx_decoding_scale(stored) : float_of(stored));
      };
      // Other lanes have fetched most later scales into the L1 cache.
      const auto scale_of = [&](std::uint32_t group) {
        return value_of(load_scale(message, group));
      };
      const float first = value_of(fetched.scale[v]);
      const auto& end = runs_[v].end;
      if constexpr (kRegular) {
        add_each([&](float code, int) { return code * first; });
      } else if (end[1] == kVector) {
        const float second = scale_of(runs_[v].group[1]);
        add_each([&](float code, int i) { return code * (i < end[0] ? first : second); });
      } else if (end[2] == kVector) {
        const float second = scale_of(runs_[v].group[1]);
        const float third = scale_of(runs_[v].group[2]);
        add_each([&](float code, int i) {
          return code * (i < end[0] ? first : i < end[1] ? second : third);
        });
      } else {
        for (int from = 0, to = 0; from < min(kVector, left_at(v)); from = to) {
          const GroupRun run = group_run_at(job_, at(v) + from);
          const float scale = scale_of(run.group);
          to = from + run.length;
          add_each([&](float code, int i) { return i >= from && i < to ? code * scale : -0.0F; });
        }
      }
    }
  }

  template <class Wide>
  __device__ __forceinline__ void add_wide(const std::byte* values, float factor) {
    using Block = Words<kVector * sizeof(typename Wide::Storage)>;
    const auto* from = reinterpret_cast<const typename Wide::Storage*>(values) + first_;
    if (!is_whole_and_aligned(from)) {
      return each([&](float& total, int offset) {
        if (offset < left_)
          total = __fmaf_rn(Wide::load(in_device_memory(from + offset)), factor, total);
      });
    }
    Block blocks[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      blocks[v] = left_at(v) > 0
                      ? in_device_memory(reinterpret_cast<const Block*>(from + v * kStride))
                      : Block{};
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kVector; i += 2) {
        const float2 both = get_pair<Wide>(blocks[v], i / 2);
        totals_[v].value[i] = __fmaf_rn(both.x, factor, totals_[v].value[i]);
        totals_[v].value[i + 1] = __fmaf_rn(both.y, factor, totals_[v].value[i + 1]);
      }
    }
  }

  __device__ __forceinline__ void divide(float divisor) {
    if ((bits_of(divisor) << 9) != 0) return each([&](float& total, int) { total /= divisor; });
    const float inverse = 1 / divisor;  // It is exact, since the divisor is a power of two.
    each([&](float& total, int) { total *= inverse; });
  }

  /// Finds the largest magnitude in each vector, for requantize().
  __device__ __forceinline__ void measure() {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      amax_[v] = 0;
#pragma unroll
      for (const float value : totals_[v].value) amax_[v] = max(amax_[v], magnitude_of(value));
    }
  }

  /// With `measures`, it also does what measure() does, and so saves a comparison an element.
  __device__ __forceinline__ void resolve_overflows(const Terms& terms, bool measures,
                                                    bool mismatch) {
    bool any = false;
    if (measures) {
      measure();
#pragma unroll
      for (const std::uint32_t amax : amax_) any |= is_out_of_range(job_, float_of(amax));
    } else {
      each([&](float total, int) { any |= is_out_of_range(job_, total); });
    }
    if (!any || mismatch) return;
    // A loop cannot index registers, so this rare case works on a copy in local memory.
    constexpr int kCount = kVectors * kVector;
    float copy[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) copy[i] = totals_[i / kVector].value[i % kVector];
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) {
      const int offset = i / kVector * kStride + i % kVector;
      if (offset < left_ && is_out_of_range(job_, copy[i]))
        copy[i] = resolve_overflow(job_, job_.piece, terms, first_ + offset, copy[i]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals_[i / kVector].value[i % kVector] = copy[i];
    measure();
  }

  template <class Wide>
  __device__ __forceinline__ void store() {
    using Block = Words<kVector * sizeof(typename Wide::Storage)>;
    auto* to = reinterpret_cast<typename Wide::Storage*>(job_.piece.strided) + first_;
    if (!is_whole_and_aligned(to)) {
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
      if constexpr (kRegular && std::is_same_v<Wide, F32>) {
        store_by_warp(block, to + v * kStride - lane() * kVector, left_at(v) + lane() * kVector);
      } else if (left_at(v) > 0) {
        in_device_memory(reinterpret_cast<Block*>(to + v * kStride)) = block;
      }
    }
  }

  /// A scale group is made of the vectors of neighbouring lanes. Totals beyond the end are zero.
  template <Format kFormat>
  __device__ __forceinline__ void requantize(const Frame& frame) {
    const Piece& piece = job_.piece;
    const int lanes = (has_e8m0_scales(piece.scaling) ? kMxBlock : kBlock) / kVector;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      std::uint32_t amax = amax_[v];
      for (int step = 1; step < lanes; step *= 2)
        amax = max(amax, __shfl_xor_sync(kAllLanes, amax, step));
      if (left_at(v) <= 0) continue;
      const float scale =
          make_scale<kMayBePacked>(piece, amax, runs_[v].group[0], lane() % lanes == 0);
#pragma unroll
      for (float& value : totals_[v].value) value *= scale;
      if (!kRegular && piece.stochastic) {
        const auto counter = static_cast<std::uint32_t>(
            piece.rng_offset + (frame.device_rng_offset != nullptr ? *frame.device_rng_offset : 0) +
            at(v));
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          totals_[v].value[i] =
              round_stochastically(totals_[v].value[i], counter + i, format_row(kFormat));
        }
      }
      const auto pair = [&](int i) {
        return to_codes<kFormat>({totals_[v].value[i], totals_[v].value[i + 1]});
      };
      Words<kVector> codes;
#pragma unroll
      for (int i = 0; i < kVector / 4; ++i) codes.word[i] = pair(4 * i) | pair(4 * i + 2) << 16;
      store_codes<format_row(kFormat).bits>(codes, v);
    }
  }

 private:
  [[nodiscard]] __device__ int bits() const { return kMayBePacked ? job_.wire_bits : 8; }

  /// Where a vector's codes start, unless has_gaps().
  [[nodiscard]] __device__ std::int64_t code_offset(int v) const {
    return kMayBePacked ? at(v) / 8 * bits() : at(v);
  }

  [[nodiscard]] __device__ const std::byte* codes_in(const std::byte* message, int v) const {
    return message + codes_ + v * (kStride / 8) * bits();
  }

  [[nodiscard]] __device__ const std::byte* scale_in(const std::byte* message,
                                                     std::uint32_t group) const {
    return message + job_.scales + std::uint64_t{group} * (e8m0_ ? 1U : 4U);
  }

  [[nodiscard]] __device__ std::uint32_t load_scale(const std::byte* message,
                                                    std::uint32_t group) const {
    const std::byte* scale = &in_device_memory(scale_in(message, group));
    return e8m0_ ? static_cast<std::uint32_t>(*scale)
                 : *reinterpret_cast<const std::uint32_t*>(scale);
  }

  /// Whether unused bits lie between the rows of codes.
  [[nodiscard]] __device__ bool has_gaps() const {
    return !kRegular && job_.rows > 1 && !fills_its_bytes(bits(), job_.piece.extent[kColumnAxis]);
  }

  /// Loads and spreads a vector's codes one by one.
  [[nodiscard]] __device__ __forceinline__ Words<kVector> gather_codes(const std::byte* codes,
                                                                       int v) const {
    const std::int64_t columns = job_.piece.extent[kColumnAxis];
    const std::int64_t row_step = row_bytes(bits(), columns);
    const std::byte* row = codes + at(v) / columns * row_step;
    std::int64_t column = at(v) % columns;
    Words<kVector> spread{};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (i < left_at(v)) spread.word[i / 4] |= code_at(row, bits(), column) << i % 4 * 8;
      if (++column < columns) continue;
      column = 0;
      row += row_step;
    }
    return spread;
  }

  /// Stores a vector's spread codes. Where a sum is quantized at once, its rows have no gaps.
  template <int kBits>
  __device__ __forceinline__ void store_codes(const Words<kVector>& spread, int v) const {
    std::byte* to = &in_device_memory(job_.piece.codes + code_offset(v));
    const auto codes = pack_codes<kBits>(spread);
    const bool whole = kRegular || left_at(v) >= kVector;
    if constexpr (kBits == 8) {
      if (whole) *reinterpret_cast<Words<kVector>*>(to) = codes;
    } else {
#pragma unroll
      for (int i = 0; i < kVector * kBits / 32; ++i) {
        if (whole) reinterpret_cast<std::uint32_t*>(to)[i] = codes.word[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kVector * kBits / 8; ++i) {
      const int bits_left = left_at(v) * kBits - 8 * i;
      const std::uint32_t mask = kBits < 8 && bits_left < 8 ? ~(~0U << max(bits_left, 0)) : ~0U;
      if (!whole && bits_left > 0)
        to[i] = static_cast<std::byte>(codes.word[i / 4] >> i % 4 * 8 & mask);
    }
  }

  [[nodiscard]] __device__ std::int64_t at(int v) const { return first_ + v * kStride; }
  [[nodiscard]] __device__ int left_at(int v) const { return left_ - v * kStride; }

  /// Whether no vector is cut short, and all are aligned at `wide`.
  [[nodiscard]] __device__ bool is_whole_and_aligned(const void* wide) const {
    return kRegular || (left_at(kVectors - 1) >= kVector &&
                        reinterpret_cast<std::uintptr_t>(wide) % kPacket == 0);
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
  bool e8m0_;
  int left_;
  std::size_t codes_;  ///< Where the first vector's codes lie in a message.
  VectorRuns<kRegular ? 1 : 3> runs_[kVectors];
  Vector totals_[kVectors];
  std::uint32_t amax_[kVectors]{};
};

template <bool kRegular, bool kMayBePacked>
__global__ void __launch_bounds__(kSumThreads, kRegular ? 6 : 5)
    sum(const __grid_constant__ SumGrid grid) {
  const SumJob& job = fetch_job(grid.jobs);
  const Piece& piece = job.piece;
  const std::span terms(grid.terms.data(), grid.terms.count);
  const std::int64_t task = blockIdx.x - job.first_task;
  Totals<kRegular, kMayBePacked> totals(job, task * kSumTask + threadIdx.x * kVector);
  const bool scaled = piece.has_scales();
  // Null for a term that is not quantized.
  const auto coded = [&](unsigned term) -> const std::byte* {
    if (!scaled || term >= terms.size()) return nullptr;
    return kRegular ? terms[term].message : job.base_of(terms[term]);
  };
  for (unsigned term = 0; term < kTermsAhead && term < terms.size(); ++term)
    totals.prefetch(coded(term));
  bool mismatch = false;
  for (unsigned term = lane(); term < terms.size(); term += kWarp) {
    mismatch |= header_mismatches(job, terms[term], grid.frame, task == 0 && threadIdx.x < kWarp);
  }
  __syncwarp();
  if (piece.codes != nullptr && task == 0 && threadIdx.x < kWireAlignment) {
    write_framing(piece, grid.frame, static_cast<int>(threadIdx.x));
  }

  const auto add_wide = [&](Element element, const std::byte* values, float factor) {
    visit_wide(element,
               [&](auto wide) { totals.template add_wide<decltype(wide)>(values, factor); });
  };
  const Format format = piece.format;
  auto next = totals.fetch(coded(0));
#pragma unroll 1
  for (unsigned term = 0; term < terms.size(); ++term) {
    const std::byte* message = coded(term);
    const auto fetched = next;
    if (term + kTermsAhead < terms.size()) totals.prefetch(coded(term + kTermsAhead));
    if (message == nullptr)
      add_wide(job.wide_type_of(terms[term]), job.wide_values_of(terms[term]),
               terms[term].headroom_factor());
    next = totals.fetch(coded(term + 1));
    if (message != nullptr)
      visit_format<kMayBePacked>(format, [&]<Format kFormat>(FormatTag<kFormat>) {
        totals.template add<kFormat>(message, fetched, terms[term].headroom_factor());
      });
  }
  mismatch = __any_sync(kAllLanes, mismatch);
  const float divisor = grid.divisor * piece.headroom_factor();
  if (mismatch || divisor != 1) totals.divide(mismatch ? float_of(kNanBits) : divisor);
  if (grid.accumulates) add_wide(piece.element, piece.strided, 1);
  const bool requantizes = piece.codes != nullptr && scaled;
  totals.resolve_overflows({terms, grid.op, grid.divisor, grid.accumulates}, requantizes, mismatch);
  __syncwarp();

  if (!requantizes) {
    visit_wide(piece.element, [&](auto wide) { totals.template store<decltype(wide)>(); });
  } else {
    visit_format<kMayBePacked>(format, [&]<Format kFormat>(FormatTag<kFormat>) {
      totals.template requantize<kFormat>(grid.frame);
    });
  }
}

}  // namespace

const void* sum_kernel(bool regular, bool packed) {
  if (packed) return reinterpret_cast<const void*>(regular ? &sum<true, true> : &sum<false, true>);
  return reinterpret_cast<const void*>(regular ? &sum<true, false> : &sum<false, false>);
}

}  // namespace fp8comm::detail::cuda
