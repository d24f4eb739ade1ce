#pragma once

#include <cstdint>
#include <string_view>

#include "fp8comm/dtype.hpp"

namespace fp8comm {

/// Which elements of a tensor [..., R, C] share a scale. The last group of a row or column may be
/// short. A vector is one row.
enum class Scaling : std::uint8_t {
  tensor,  ///< All of them.
  row,     ///< Each row.
  block,   ///< 128 neighbours in a row.
  tile,    ///< 128 x 128 of each matrix. Needs two dimensions.
  mx,      ///< 32 neighbours in a row, with a power-of-two scale in e8m0.
};

struct Recipe {
  Scaling scaling = Scaling::block;
  DType dtype = DType::e4m3fn;  ///< Or e5m2, e2m5, e2m3 or e2m1.
  bool pow2 = false;            ///< Use powers of two as scales.
  bool stochastic = false;      ///< Round to a neighbour with probability by distance.
  std::uint64_t seed = 0;       ///< For `stochastic`: see docs/numerics.md.

  friend bool operator==(const Recipe&, const Recipe&) = default;
};

/// The enumerator's own spelling.
std::string_view name(Scaling scaling);

/// e8m0fnu for mx, and f32 otherwise.
DType scale_dtype(Scaling scaling);

}  // namespace fp8comm
