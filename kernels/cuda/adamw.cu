#include "kernels/adamw.hpp"
#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/span.cuh"

#include "kernels/cuda/warp_copy.cuh"

// A warp takes one scale group at a time, and each lane four neighbouring elements: a quad.

namespace fp8comm::detail::cuda {
namespace {

constexpr int kQuad = kBlock / kWarp;
constexpr int kTurns = kAdamWTask / kMomentTask;

/// The bytes of four elements as memory holds them, so that all loads start before any is used.
using Quad = Words<kPacket>;

/// Calls `visit` with an unsigned type of `width` bytes.
template <class Visit>
__device__ __forceinline__ void visit_width(int width, Visit visit) {
  width == 4 ? visit(std::uint32_t{}) : width == 2 ? visit(std::uint16_t{}) : visit(std::uint8_t{});
}

template <class Bits>
__device__ __forceinline__ bool is_one_vector(const Bits* data, int count) {
  return count == kQuad && reinterpret_cast<std::uintptr_t>(data) % (kQuad * sizeof(Bits)) == 0;
}

template <class Bits>
using Vector = std::conditional_t<sizeof(Bits) == 4, uint4,
                                  std::conditional_t<sizeof(Bits) == 2, uint2, std::uint32_t>>;

/// What lies beyond `count` is zero.
__device__ __forceinline__ Quad load_quad(const void* data, Element element, std::int64_t at,
                                          int count) {
  Quad quad{};
  visit_width(element_bytes(element), [&]<class Bits>(Bits) {
    const Bits* from = static_cast<const Bits*>(data) + at;
    if (is_one_vector(from, count)) {
      const Vector<Bits> vector = in_device_memory(reinterpret_cast<const Vector<Bits>*>(from));
      memcpy(quad.word, &vector, sizeof vector);
      return;
    }
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const std::uint32_t bits = i < count ? in_device_memory(from + i) : 0;
      quad.word[i * sizeof(Bits) / 4] |= bits << i * sizeof(Bits) % 4 * 8;
    }
  });
  return quad;
}

__device__ __forceinline__ void store_quad(void* data, Element element, std::int64_t at, int count,
                                           const Quad& quad) {
  visit_width(element_bytes(element), [&]<class Bits>(Bits) {
    Bits* to = static_cast<Bits*>(data) + at;
    if (is_one_vector(to, count)) {
      Vector<Bits> vector;
      memcpy(&vector, quad.word, sizeof vector);
      in_device_memory(reinterpret_cast<Vector<Bits>*>(to)) = vector;
      return;
    }
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (i < count)
        in_device_memory(to + i) = quad.word[i * sizeof(Bits) / 4] >> i * sizeof(Bits) % 4 * 8;
    }
  });
}

struct Floats {
  float value[kQuad];
};

__device__ __forceinline__ Floats widen_quad(const Quad& quad, Element element) {
  Floats floats;
  visit_wide(element, [&]<class Wide>(Wide) {
    const float2 low = get_pair<Wide>(quad, 0);
    const float2 high = get_pair<Wide>(quad, 1);
    floats = {low.x, low.y, high.x, high.y};
  });
  return floats;
}

__device__ __forceinline__ Quad narrow_quad(const Floats& floats, Element element) {
  Quad quad{};
  visit_wide(element, [&]<class Wide>(Wide) {
    set_pair<Wide>(quad, 0, {floats.value[0], floats.value[1]});
    set_pair<Wide>(quad, 1, {floats.value[2], floats.value[3]});
  });
  return quad;
}

__device__ __forceinline__ Floats decode_quad(const Quad& codes, float scale) {
  const float2 low = get_code_pair<kMomentFormat>(codes, 0);
  const float2 high = get_code_pair<kMomentFormat>(codes, 1);
  return {decode<F32>(low.x, scale), decode<F32>(low.y, scale), decode<F32>(high.x, scale),
          decode<F32>(high.y, scale)};
}

/// Four codes of a mean, and the scale of their block.
struct Coded {
  Quad codes;
  float scale;
};

__device__ __forceinline__ Floats decode_means(const Coded& coded, const Quad& square) {
  Floats means = decode_quad(coded.codes, fabsf(coded.scale));
  if (coded.scale < 0) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) means.value[i] *= mean_divisor(float_of(square.word[i]));
  }
  return means;
}

/// Moves each element that equals its stale value one code towards zero. Elements have `kBits`
/// bits, and no stale value is zero.
template <int kBits>
__device__ __forceinline__ Quad lower_quad(Quad quad, const Floats& values, const Floats& stale) {
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    if (values.value[i] == stale.value[i]) quad.word[i * kBits / 32] -= 1U << i * kBits % 32;
  }
  return quad;
}

__device__ __forceinline__ Quad narrow_means(const Floats& floats, const Floats& stale,
                                             Element element) {
  const Quad quad = narrow_quad(floats, element);
  return element == Element::f32 ? quad : lower_quad<16>(quad, widen_quad(quad, element), stale);
}

// A whole warp calls each of the next three.

__device__ __forceinline__ std::uint32_t block_amax(const Floats& floats, int count) {
  std::uint32_t amax = 0;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) amax = max(amax, i < count ? magnitude_of(floats.value[i]) : 0);
  return __reduce_max_sync(kAllLanes, amax);
}

__device__ __forceinline__ Coded encode_block(const Floats& floats, std::uint32_t amax) {
  const float scale = encoding_scale(amax, format_row(kMomentFormat), true);
  const auto pair = [&](int i) {
    return to_codes<kMomentFormat>({floats.value[i] * scale, floats.value[i + 1] * scale});
  };
  return {Quad{pair(0) | pair(2) << 16}, decoding_scale(scale)};
}

/// Stores the block's scale, and returns the codes, none of which decodes to its `stale` value.
__device__ __forceinline__ Quad encode_means(const Floats& means, const Floats& stale,
                                             const Quad& square, int count, float* stored_scale) {
  Coded coded = encode_block(means, block_amax(means, count));
  Floats stored = decode_quad(coded.codes, coded.scale);
  bool exact = true;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) exact &= stored.value[i] == means.value[i];
  if (!__all_sync(kAllLanes, exact)) {
    Floats ratios;
#pragma unroll
    for (int i = 0; i < kQuad; ++i)
      ratios.value[i] = relative_mean(means.value[i], float_of(square.word[i]));
    if (const std::uint32_t amax = block_amax(ratios, count); ratios_fit(amax)) {
      coded = encode_block(ratios, amax);
      coded.scale = -coded.scale;
      stored = decode_means(coded, square);
    }
  }
  if (lane() == 0) in_device_memory(stored_scale) = coded.scale;
  return lower_quad<8>(coded.codes, stored, stale);
}

__global__ void __launch_bounds__(kThreads, 8) adamw(const __grid_constant__ AdamWGrid grid) {
  const AdamWJob& job = fetch_job(grid.jobs);
  std::int64_t at = std::int64_t{blockIdx.x - job.first_task} * kAdamWTask + threadIdx.x * kQuad;
#pragma unroll 1
  for (int turn = 0; turn < kTurns && at - lane() * kQuad < job.count;
       ++turn, at += kThreads * kQuad) {
    const int count = job.count - at < kQuad ? static_cast<int>(job.count - at) : kQuad;
    const bool coded = job.scales != nullptr;
    const bool amsgrad = job.max_square != nullptr;
    const Quad parameter = load_quad(job.parameter, job.parameter_element, at, count);
    const Quad gradient = load_quad(job.gradient, job.gradient_element, at, count);
    const Quad mean = load_quad(job.mean, job.mean_element, at, count);
    Quad square = load_quad(job.square, Element::f32, at, count);
    Quad max_square = amsgrad ? load_quad(job.max_square, Element::f32, at, count) : Quad{};
    const float scale = coded ? in_device_memory(job.scales + at / kBlock) : 0;

    Floats parameters = widen_quad(parameter, job.parameter_element);
    const Floats gradients = widen_quad(gradient, job.gradient_element);
    Floats means = coded ? decode_means({mean, scale}, square) : widen_quad(mean, job.mean_element);
    Floats stale;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      AdamWValues x{parameters.value[i], means.value[i], float_of(square.word[i]),
                    float_of(max_square.word[i])};
      stale.value[i] = adamw_update(x, gradients.value[i], at + i, grid.rule, job);
      parameters.value[i] = x.parameter;
      means.value[i] = x.mean;
      square.word[i] = bits_of(x.square);
      max_square.word[i] = bits_of(x.max_square);
    }

    store_quad(job.parameter, job.parameter_element, at, count,
               narrow_quad(parameters, job.parameter_element));
    store_quad(job.square, Element::f32, at, count, square);
    if (amsgrad) store_quad(job.max_square, Element::f32, at, count, max_square);
    store_quad(job.mean, job.mean_element, at, count,
               coded ? encode_means(means, stale, square, count, job.scales + at / kBlock)
                     : narrow_means(means, stale, job.mean_element));
  }
}

__global__ void __launch_bounds__(kThreads) moment(const __grid_constant__ MomentJob job) {
  const std::int64_t at = (std::int64_t{blockIdx.x} * kThreads + threadIdx.x) * kQuad;
  if (at - lane() * kQuad >= job.count) return;
  const int count = job.count - at < kQuad ? static_cast<int>(job.count - at) : kQuad;
  const Quad square = load_quad(job.square, Element::f32, at, count);
  float* scale = job.scales + at / kBlock;
  if (job.encodes) {
    const Floats means = widen_quad(load_quad(job.wide, job.element, at, count), job.element);
    const float none = float_of(kNanBits);
    store_quad(job.codes, Element::byte, at, count,
               encode_means(means, {none, none, none, none}, square, count, scale));
  } else {
    const Coded coded{load_quad(job.codes, Element::byte, at, count), in_device_memory(scale)};
    store_quad(job.wide, job.element, at, count,
               narrow_quad(decode_means(coded, square), job.element));
  }
}

}  // namespace

const void* adamw_kernel() { return reinterpret_cast<const void*>(&adamw); }

const void* moment_kernel() { return reinterpret_cast<const void*>(&moment); }

}  // namespace fp8comm::detail::cuda
