#pragma once

#include <cstdint>
#include <vector>

#include "fp8comm/recipe.hpp"
#include "kernels/packing.hpp"
#include "kernels/scalings.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/names.hpp"
#include "src/runtime/rng.hpp"
#include "src/runtime/workspace.hpp"

// The bridge is what a framework's plugin needs beyond the public API. A plugin includes no other
// header of src/ or kernels/, and uses only the names of namespace `bridge`.
//
// This part needs no communicator: devices, random numbers, names and scales.

namespace fp8comm::bridge {

using detail::default_allocator;
using detail::has_one_group;
using detail::has_row_groups;
using detail::has_tile_groups;
using detail::parse_format;
using detail::parse_reduce_op;
using detail::parse_scaling;
using detail::RngKey;
using detail::storage_bytes;
using detail::gpu::capture_id;
using detail::gpu::DeviceGuard;
using detail::gpu::Event;
using detail::gpu::is_capturing;
using detail::gpu::is_done;
using detail::gpu::order_after;
using detail::gpu::record;

/// Call it once, first. From then on stochastic calls take their keys from `next_rng_key`, and the
/// core no longer asks CUDA where a pointer lies, since the framework checks devices itself.
void attach_framework(RngKey (*next_rng_key)(Stream));

/// The elements that share a scale. A length of zero means all that there are.
struct ScaleGroup {
  Scaling scaling;
  std::int64_t rows;
  std::int64_t columns;
};

/// Those of every scaling, for a framework that has to derive scale_shape() from symbolic lengths.
std::vector<ScaleGroup> scale_groups();

/// The f32 multiplier that encodes a group whose largest magnitude is `amax`.
float encoding_scale(float amax, const Recipe& recipe);

}  // namespace fp8comm::bridge
