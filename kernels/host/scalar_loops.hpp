#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/numerics.hpp"

// One group, or a part of one, an element at a time.

namespace fp8comm::detail::host {

template <class Wide>
std::uint32_t measure_scalars(const typename Wide::Storage* wide, std::int64_t count) {
  std::uint32_t amax = 0;
  for (std::int64_t i = 0; i < count; ++i) amax = std::max(amax, magnitude_of(Wide::load(wide[i])));
  return amax;
}

template <class Wide>
void encode_scalars(const typename Wide::Storage* wide, std::uint8_t* codes, std::int64_t count,
                    float scale, Format format) {
  for (std::int64_t i = 0; i < count; ++i) codes[i] = encode(Wide::load(wide[i]), scale, format);
}

template <class Wide>
void decode_scalars(const std::uint8_t* codes, typename Wide::Storage* wide, std::int64_t count,
                    float scale, Format format) {
  for (std::int64_t i = 0; i < count; ++i) {
    wide[i] = Wide::store(decode<Wide>(widen(codes[i], format), scale));
  }
}

}  // namespace fp8comm::detail::host
