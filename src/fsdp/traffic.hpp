#pragma once

#include <cstddef>
#include <span>

#include "src/collectives/fallback.hpp"
#include "src/fsdp/weight_layout.hpp"

// The bytes that all ranks together send, from the layouts that the calls themselves follow: codes,
// scales, headers, padding and shared magnitudes. A byte counts once for each rank that receives
// it. These send nothing, and need no communicator.

namespace fp8comm::detail {

std::size_t unshard_bytes(std::span<const Parameter> parameters, int ranks,
                          const WeightRecipes& recipes);

/// Each gradient has its parameter's `dtype`, and is padded to equal shards as FSDP2 pads it.
std::size_t reduce_scatter_bytes(std::span<const Parameter> parameters, int ranks,
                                 const Recipe& recipe);

/// Of one all-reduce of all the tensors.
std::size_t all_reduce_bytes(std::span<const Payload> tensors, int ranks, const Recipe& recipe);

}  // namespace fp8comm::detail
