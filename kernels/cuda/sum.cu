#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/span.cuh"
#include "kernels/cuda/warp_copy.cuh"
#include "kernels/overflow.hpp"

// The kernel that decodes, adds, and stores or quantizes the result. A thread takes vectors of up
// to 16 neighbours in one row, which therefore share a scale.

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

struct Vector {
  float value[kVector];
};

/// Where a vector lies in every term.
struct Place {
  std::int64_t at;    ///< Among the elements.
  std::size_t codes;  ///< In bytes from the start of a message.
  std::uint32_t group;
  /// How many elements its row has from here on, up to a task's. Beyond the end it is 0 or less.
  int left;
};

/// The place of the vector numbered `index`. With `kWhole`, rows hold whole vectors, and `left`
/// counts on through the later rows.
template <bool kWhole>
__device__ __forceinline__ Place place_of(const SumJob& job, std::uint64_t index, int bits) {
  const std::int64_t columns = job.piece.extent[kColumnAxis];
  const std::uint64_t matrix_rows = job.piece.extent[kRowAxis];
  const std::uint64_t row_vectors = (columns + kVector - 1) / kVector;
  const std::uint64_t row = job.rows > 1 ? index / row_vectors : 0;
  const std::uint64_t matrix = job.rows > matrix_rows ? row / matrix_rows : 0;
  const std::int64_t column = (index - row * row_vectors) * kVector;
  const std::int64_t end = job.rows * columns;
  const std::int64_t at = kWhole ? index * kVector : row * columns + column;
  const std::int64_t left = kWhole ? end - at : at < end ? columns - column : 0;
  const std::size_t codes =
      kWhole ? index * (kVector / 8) * bits : row * row_bytes(bits, columns) + column / 8 * bits;
  return {kWhole || at < end ? at : end, job.codes + codes,
          left > 0
              ? static_cast<std::uint32_t>(job.group_of(matrix, row - matrix * matrix_rows, column))
              : 0,
          left < kSumTask ? static_cast<int>(left) : kSumTask};
}

/// Stores the first `count` elements of each lane's vector, however `to` is aligned. The lanes'
/// elements follow each other in memory. They pass through shared memory, so that the warp writes
/// whole sectors.
template <class Wide>
__device__ __forceinline__ void store_ragged(const Vector& vector, typename Wide::Storage* to,
                                             int count) {
  // In a turn, the warp stores an element for each lane. One more allows for misalignment.
  constexpr int kTurns = kVector + 1;
  // The padding puts the vectors of neighbouring lanes in different banks.
  __shared__ float slots[kSumThreads / kWarp][kTurns * (kWarp + 1)];
  const auto slot = [](unsigned i) -> float& { return slots[threadIdx.x / kWarp][i + i / kWarp]; };

  // Positions count from the aligned address at or before the first lane's.
  const auto element = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(to) / sizeof *to);
  const unsigned first = __shfl_sync(kAllLanes, element, 0);
  const unsigned start = first % kWarp;
  const unsigned own = start + element - first;
  const unsigned length = __shfl_sync(kAllLanes, own + count - start, kWarp - 1);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (i < count) slot(own + i) = vector.value[i];
  }
  __syncwarp();
  auto* in_first_turn = to - own + lane();
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const auto value = Wide::store(slot(turn * kWarp + lane()));
    if (turn * kWarp + lane() - start < length)
      in_device_memory(in_first_turn + turn * kWarp) = value;
  }
}

/// Stores each lane's aligned vector. The warp has `count` elements. Lanes that wrote their own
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
  /// A thread's share of one term, as it came from memory. Misaligned codes take one more word.
  struct Fetched {
    std::uint32_t codes[kVectors][kVector / 4 + (kRegular ? 0 : 1)];
    std::uint32_t scales[kVectors];
  };

  /// `first` is the number of this thread's first vector.
  __device__ __forceinline__ Totals(const SumJob& job, std::int64_t first)
      : job_(job), e8m0_(has_e8m0_scales(job.piece.scaling)), scales_(job.scales) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      places_[v] = place_of<kRegular>(job, first + v * kSumThreads, bits());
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
      prefetch_if(places_[v].group != 0, scale_in(message, places_[v].group));
    }
  }

  /// It uses nothing that it loads, so that the thread need not wait for the loads. What lies
  /// beyond the end is left as it was.
  template <Format kFormat>
  __device__ __forceinline__ void fetch(const std::byte* message, Fetched& fetched) const {
    constexpr int kBits = format_row(kFormat).bits;
    // The widest load to which every vector's codes are aligned.
    using Load = std::conditional_t<!kRegular || kBits == 6, std::uint32_t,
                                    std::conditional_t<kBits == 8, uint4, uint2>>;
    constexpr int kLoads = kVector * kBits / 8 / sizeof(Load) + (kRegular ? 0 : 1);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (left_at(v) <= 0) continue;
      // A short vector runs on into the next row, or into the padding and the scales.
      const auto* codes = reinterpret_cast<const Load*>(codes_in(message, v, kBits) - skew(v));
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const Load loaded = in_device_memory(codes + i);
        memcpy(fetched.codes[v] + i * sizeof(Load) / 4, &loaded, sizeof loaded);
      }
      fetched.scales[v] = load_scale(message, places_[v].group);
    }
  }

  /// Adds a term's codes times their scales and `factor`.
  template <Format kFormat>
  __device__ __forceinline__ void add(const Fetched& fetched, float factor) {
    constexpr int kBits = format_row(kFormat).bits;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const std::uint32_t* words = fetched.codes[v];
      Words<kVector> codes{};
#pragma unroll
      for (int i = 0; i < kVector * kBits / 32; ++i)
        codes.word[i] = kRegular ? words[i] : __funnelshift_r(words[i], words[i + 1], 8 * skew(v));
      const std::uint32_t stored = fetched.scales[v];
      const float scale = factor * (e8m0_ ? mx_decoding_scale(stored) : float_of(stored));
#pragma unroll
      for (int i = 0; i < kVector; i += 2) {
        const float2 both = get_code_pair<kFormat, kBits>(codes, i / 2);
        totals_[v].value[i] += both.x * scale;
        totals_[v].value[i + 1] += both.y * scale;
      }
    }
  }

  template <class Wide>
  __device__ __forceinline__ void add_wide(const std::byte* values, float factor) {
    using Block = Words<kVector * sizeof(typename Wide::Storage)>;
    const auto* from = reinterpret_cast<const typename Wide::Storage*>(values);
    if (!is_whole_and_aligned(from)) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (left_at(v) <= 0) continue;
        // A short vector repeats its last element, so that no load waits behind a branch.
#pragma unroll
        for (int i = 0; i < kVector; ++i) {
          const float value = Wide::load(in_device_memory(from + at(v) + min(i, left_at(v) - 1)));
          totals_[v].value[i] = __fmaf_rn(value, factor, totals_[v].value[i]);
        }
      }
      return;
    }
    Block blocks[kVectors];
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      blocks[v] =
          left_at(v) > 0 ? in_device_memory(reinterpret_cast<const Block*>(from + at(v))) : Block{};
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

  /// Zeroes what short vectors have added up beyond the ends of their rows.
  __device__ __forceinline__ void clear_overhang() {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
#pragma unroll
      for (int i = 0; i < kVector; ++i)
        totals_[v].value[i] = i < left_at(v) ? totals_[v].value[i] : 0;
    }
  }

  __device__ __forceinline__ void divide(float divisor) {
    if ((bits_of(divisor) << 9) != 0) return each([&](float& total) { total /= divisor; });
    const float inverse = 1 / divisor;  // It is exact, since the divisor is a power of two.
    each([&](float& total) { total *= inverse; });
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
      each([&](float total) { any |= is_out_of_range(job_, total); });
    }
    if (!any || mismatch) return;
    // A loop cannot index registers, so this rare case works on a copy in local memory.
    constexpr int kCount = kVectors * kVector;
    float copy[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) copy[i] = totals_[i / kVector].value[i % kVector];
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) {
      static_assert(kVectors == 2);
      const bool in_first = i < kVector;
      const std::int64_t element = (in_first ? at(0) : at(1)) + i % kVector;
      if (i % kVector < (in_first ? left_at(0) : left_at(1)) && is_out_of_range(job_, copy[i]))
        copy[i] = resolve_overflow(job_, job_.piece, terms, element, copy[i]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals_[i / kVector].value[i % kVector] = copy[i];
    measure();
  }

  template <class Wide>
  __device__ __forceinline__ void store() {
    using Block = Words<kVector * sizeof(typename Wide::Storage)>;
    auto* to = reinterpret_cast<typename Wide::Storage*>(job_.piece.strided);
    if (!is_whole_and_aligned(to)) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        store_ragged<Wide>(totals_[v], to + at(v), min(left_at(v), kVector));
      return;
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      Block block;
#pragma unroll
      for (int i = 0; i < kVector; i += 2) {
        set_pair<Wide>(block, i / 2, {totals_[v].value[i], totals_[v].value[i + 1]});
      }
      if constexpr (kRegular && std::is_same_v<Wide, F32>) {
        store_by_warp(block, to + at(v) - lane() * kVector, left_at(v) + lane() * kVector);
      } else if (left_at(v) > 0) {
        in_device_memory(reinterpret_cast<Block*>(to + at(v))) = block;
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
          make_scale<kMayBePacked>(piece, amax, places_[v].group, lane() % lanes == 0);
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

  [[nodiscard]] __device__ const std::byte* codes_in(const std::byte* message, int v,
                                                     int bits) const {
    return message + (kRegular ? places_[0].codes + v * (kStride / 8) * bits : places_[v].codes);
  }

  /// How many bytes into a word a vector's codes start.
  [[nodiscard]] __device__ unsigned skew(int v) const {
    return kRegular ? 0 : places_[v].codes % 4;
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

  /// Stores a vector's codes. Where a sum is quantized at once, only its last can be short.
  template <int kBits>
  __device__ __forceinline__ void store_codes(const Words<kVector * kBits / 8>& codes,
                                              int v) const {
    std::byte* to = &in_device_memory(job_.piece.codes + at(v) / 8 * kBits);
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

  // In a regular sum the first vector's place gives the others, which saves registers.
  [[nodiscard]] __device__ std::int64_t at(int v) const {
    return kRegular ? places_[0].at + v * kStride : places_[v].at;
  }
  [[nodiscard]] __device__ int left_at(int v) const {
    return kRegular ? places_[0].left - v * kStride : places_[v].left;
  }

  /// Whether none of the warp's vectors is cut short, and all are aligned in `wide`.
  template <class Storage>
  [[nodiscard]] __device__ bool is_whole_and_aligned(const Storage* wide) const {
    bool all = true;
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      all &= left_at(v) >= kVector && reinterpret_cast<std::uintptr_t>(wide + at(v)) % kPacket == 0;
    return kRegular || __all_sync(kAllLanes, all);
  }

  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kVectors * kVector; ++i) visit(totals_[i / kVector].value[i % kVector]);
  }

  const SumJob& job_;
  bool e8m0_;
  std::size_t scales_;
  Place places_[kVectors];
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
  Totals<kRegular, kMayBePacked> totals(job, task * (kSumTask / kVector) + threadIdx.x);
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
        totals.template add<kFormat>(fetched, factor);
        message = following;
      }
    });
  }
  mismatch = __any_sync(kAllLanes, mismatch);
  const float divisor = grid.divisor * piece.headroom_factor();
  if (mismatch || divisor != 1) totals.divide(mismatch ? float_of(kNanBits) : divisor);
  if (grid.accumulates) add_wide(piece.element, piece.strided, 1);
  if (!kRegular) totals.clear_overhang();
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
