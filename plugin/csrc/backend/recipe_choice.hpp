#pragma once

#include <c10/util/FunctionRef.h>

#include <string_view>
#include <vector>

#include "plugin/csrc/backend/compression.hpp"
#include "plugin/csrc/backend/request.hpp"

namespace fp8comm::plugin {

/// Collective. The largest of each value among the ranks.
using MaxAmongRanks =
    c10::function_ref<std::vector<std::int64_t>(const std::vector<std::int64_t>&)>;

/// Gives a recipe to the items that `block` quantizes, and returns a reason for each wide one that
/// it leaves exact. All ranks decide alike: it looks only at what c10d has them agree on, and so
/// never at strides. The sizes of an all-to-all are each rank's own, so there it asks the others.
std::vector<std::string_view> choose_recipes(Request& request, const Compression& block, int size,
                                             MaxAmongRanks max_among_ranks);

}  // namespace fp8comm::plugin
