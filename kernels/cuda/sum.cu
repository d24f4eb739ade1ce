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

__device__ __forceinline__ void prefetch_if(bool wanted, const std::byte* data) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p prefetch.global.L2 [%1]; }" ::"r"(int{wanted}),
      "l"(data));
}

/// Returns its argument, which the compiler then takes for a new value. That keeps it from moving
/// what depends on the value out of the loop over terms, where each result would hold a register.
__device__ __forceinline__ std::uint32_t recomputed(std::uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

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
  __device__ __forceinline__ VectorRuns(const Job& job, std::uint64_t at, int count) : ends(0) {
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
      ends |= covered << 8 * i;
    }
  }

  /// The count of elements in the runs up to this one.
  [[nodiscard]] __device__ int end(int run) const { return ends >> 8 * run & 0xFF; }

  std::uint32_t group[kRuns];
  std::uint32_t ends;  ///< A byte for each run, to save registers.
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
  static constexpr int kRuns = kRegular ? 1 : 3;

  /// A thread's share of one term, as it came from memory.
  struct Fetched {
    Words<kVector> codes[kVectors];
    std::uint32_t scales[kVectors][kRuns];
  };

  __device__ __forceinline__ Totals(const SumJob& job, std::int64_t first)
      : job_(job), first_(first), e8m0_(has_e8m0_scales(job.piece.scaling)) {
    const std::int64_t left = job.rows * job.piece.extent[kColumnAxis] - first;
    left_ = left < kSumTask ? static_cast<int>(left) : kSumTask;
    codes_ = job.codes + code_offset(0);
    scales_ = job.scales;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      runs_[v] = {job, static_cast<std::uint64_t>(at(v)), left_at(v)};
#pragma unroll
      for (float& value : totals_[v].value) value = -0.0F;
    }
  }

  /// `message` is null for a term that is not quantized.
  __device__ __forceinline__ void prefetch(const std::byte* message, int bits) const {
    if (message == nullptr) {
      const int width = element_bytes(element_of(job_.own_dtype));
#pragma unroll
      for (int v = 0; v < kVectors; ++v) prefetch_if(left_at(v) > 0, job_.own + at(v) * width);
      return;
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      prefetch_if(left_at(v) > 0, codes_in(message, v, bits));
      // Requests for the one scale of a tensor would queue up at a single line.
      prefetch_if(runs_[v].group[0] != 0, scale_in(message, runs_[v].group[0]));
    }
  }

  /// It uses nothing that it loads, so that the thread need not wait for the loads. What lies
  /// beyond the end is left as it was.
  template <Format kFormat>
  __device__ __forceinline__ void fetch(const std::byte* message, Fetched& fetched) const {
    constexpr int kBits = format_row(kFormat).bits;
    // The widest load to which every vector's codes are aligned.
    using Load =
        std::conditional_t<kBits == 8, uint4, std::conditional_t<kBits == 4, uint2, std::uint32_t>>;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (left_at(v) <= 0) continue;
      // A short last vector runs on into the padding and the scales.
      const auto* codes = reinterpret_cast<const Load*>(codes_in(message, v, kBits));
#pragma unroll
      for (unsigned i = 0; i < kVector * kBits / 8 / sizeof(Load); ++i) {
        const Load loaded = in_device_memory(codes + i);
        memcpy(fetched.codes[v].word + i * sizeof(Load) / 4, &loaded, sizeof loaded);
      }
      // Loads return in order, so a scale loaded later would wait for the next term's codes.
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        fetched.scales[v][run] = load_scale(message, runs_[v].group[run]);
    }
  }

  /// Adds a term's codes times their scales and `factor`.
  template <Format kFormat>
  __device__ __forceinline__ void add(const std::byte* message, const Fetched& fetched,
                                      float factor) {
    constexpr int kBits = format_row(kFormat).bits;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Words<kVector> codes = is_packed(kFormat) && has_gaps()
                                       ? gather_codes<kBits>(message + job_.codes, v)
                                       : fetched.codes[v];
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
      const float first = value_of(fetched.scales[v][0]);
      auto runs = runs_[v];
      if (!kRegular) runs.ends = recomputed(runs.ends);
      // Testing the bits of a mask takes fewer instructions than comparing.
      const std::uint32_t after_first = ~0U << runs.end(0);
      if constexpr (kRegular) {
        add_each([&](float code, int) { return code * first; });
      } else if (runs.end(1) == kVector) {
        const float second = value_of(fetched.scales[v][1]);
        add_each([&](float code, int i) { return code * (after_first >> i & 1 ? second : first); });
      } else if (runs.end(2) == kVector) {
        const std::uint32_t after_second = ~0U << runs.end(1);
        const float second = value_of(fetched.scales[v][1]);
        const float third = value_of(fetched.scales[v][2]);
        add_each([&](float code, int i) {
          return code * (after_second >> i & 1 ? third : after_first >> i & 1 ? second : first);
        });
      } else {
        for (int from = 0, to = 0; from < min(kVector, left_at(v)); from = to) {
          const GroupRun run = group_run_at(job_, at(v) + recomputed(from));
          const float scale = value_of(load_scale(message, run.group));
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
      store_codes<format_row(kFormat).bits>(
          to_packed_codes<kFormat, kVector>([&](int i) { return totals_[v].value[i]; }), v);
    }
  }

 private:
  [[nodiscard]] __device__ int bits() const { return kMayBePacked ? job_.wire_bits : 8; }

  /// Where a vector's codes start, unless has_gaps().
  [[nodiscard]] __device__ std::int64_t code_offset(int v) const {
    return kMayBePacked ? at(v) / 8 * bits() : at(v);
  }

  [[nodiscard]] __device__ const std::byte* codes_in(const std::byte* message, int v,
                                                     int bits) const {
    return message + codes_ + v * (kStride / 8) * bits;
  }

  [[nodiscard]] __device__ const std::byte* scale_in(const std::byte* message,
                                                     std::uint32_t group) const {
    return message + scales_ + std::uint64_t{group} * (e8m0_ ? 1U : 4U);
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

  /// Loads a vector's codes one by one, and packs them without gaps.
  template <int kBits>
  [[nodiscard]] __device__ __forceinline__ Words<kVector> gather_codes(const std::byte* codes,
                                                                       int v) const {
    const std::int64_t columns = job_.piece.extent[kColumnAxis];
    const std::int64_t row_step = row_bytes(kBits, columns);
    const std::int64_t first = first_ + recomputed(v * kStride);
    const auto count = static_cast<int>(recomputed(left_at(v)));
    const std::byte* row = codes + first / columns * row_step;
    std::int64_t column = first % columns;
    Words<kVector> packed{};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const std::uint32_t code = i < count ? code_at(row, kBits, column) : 0;
      const int shift = i * kBits % 32;
      packed.word[i * kBits / 32] |= code << shift;
      if (shift + kBits > 32) packed.word[i * kBits / 32 + 1] |= code >> (32 - shift);
      if (++column < columns) continue;
      column = 0;
      row += row_step;
    }
    return packed;
  }

  /// Stores a vector's codes. Where a sum is quantized at once, its rows have no gaps.
  template <int kBits>
  __device__ __forceinline__ void store_codes(const Words<kVector * kBits / 8>& codes,
                                              int v) const {
    std::byte* to = &in_device_memory(job_.piece.codes + code_offset(v));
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
  std::size_t scales_;
  VectorRuns<kRuns> runs_[kVectors];
  Vector totals_[kVectors];
  std::uint32_t amax_[kVectors]{};
};

template <bool kRegular, bool kMayBePacked>
__global__ void __launch_bounds__(kSumThreads, kRegular ? 6 : 4)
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
    totals.prefetch(coded(term), kMayBePacked ? job.wire_bits : 8);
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
  const auto prefetch_after = [&](unsigned term, int bits) {
    if (term + kTermsAhead < terms.size()) totals.prefetch(coded(term + kTermsAhead), bits);
  };
#pragma unroll 1
  for (unsigned term = 0; term < terms.size();) {
    const std::byte* message = coded(term);
    if (message == nullptr) {
      prefetch_after(term, kMayBePacked ? job.wire_bits : 8);
      add_wide(job.wide_type_of(terms[term]), job.wide_values_of(terms[term]),
               terms[term].headroom_factor());
      ++term;
      continue;
    }
    // Quantized terms that follow each other have a loop for each format.
    visit_format<kMayBePacked>(format, [&]<Format kFormat>(FormatTag<kFormat>) {
      typename decltype(totals)::Fetched next{};
      totals.template fetch<kFormat>(message, next);
#pragma unroll 1
      for (; message != nullptr; ++term) {
        const auto fetched = next;
        const float factor = terms[term].headroom_factor();
        const std::byte* following = coded(term + 1);
        prefetch_after(term, format_row(kFormat).bits);
        if (following != nullptr) totals.template fetch<kFormat>(following, next);
        totals.template add<kFormat>(message, fetched, factor);
        message = following;
      }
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
