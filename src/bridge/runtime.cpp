#include "src/bridge/runtime.hpp"

#include "kernels/layout.hpp"
#include "kernels/numerics.hpp"
#include "src/runtime/device_check.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::bridge {

void attach_framework(RngKey (*next_rng_key)(Stream)) {
  detail::DeviceCheck::disable();
  detail::rng_key_source = next_rng_key;
}

std::vector<ScaleGroup> scale_groups() {
  std::vector<ScaleGroup> groups;
  for (std::size_t row = 0; row < detail::kScalings.size(); ++row) {
    const auto scaling = static_cast<Scaling>(row);
    const auto length = [extent = detail::group_extent(scaling)](int axis) {
      return extent[axis] == detail::kUnbounded ? 0 : extent[axis];
    };
    groups.push_back({scaling, length(detail::kRowAxis), length(detail::kColumnAxis)});
  }
  return groups;
}

float encoding_scale(float amax, const Recipe& recipe) {
  const auto format = detail::find_format(recipe.dtype);
  FP8COMM_REQUIRE(format, "no recipe takes the dtype {}", name(recipe.dtype));
  return detail::encoding_scale(detail::magnitude_of(amax), format_row(*format), recipe.pow2);
}

}  // namespace fp8comm::bridge
