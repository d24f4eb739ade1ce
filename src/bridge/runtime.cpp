#include "src/bridge/runtime.hpp"

#include "kernels/layout.hpp"
#include "src/runtime/residence.hpp"

namespace fp8comm::bridge {

void attach_framework(RngKey (*next_rng_key)(Stream)) {
  detail::Residence::trust_all();
  detail::rng_key_source = next_rng_key;
}

std::vector<ScaleGroup> scale_groups() {
  using enum Scaling;
  std::vector<ScaleGroup> groups;
  for (const Scaling scaling : {tensor, row, block, tile, mx}) {
    const auto length = [extent = detail::group_extent(scaling)](int axis) {
      return extent[axis] == detail::kUnbounded ? 0 : extent[axis];
    };
    groups.push_back({scaling, length(detail::kRowAxis), length(detail::kColumnAxis)});
  }
  return groups;
}

float encoding_scale(float amax, const Recipe& recipe) {
  return detail::encoding_scale(detail::magnitude_of(amax),
                                detail::fp8_format(recipe.dtype == DType::e5m2), recipe.pow2);
}

}  // namespace fp8comm::bridge
