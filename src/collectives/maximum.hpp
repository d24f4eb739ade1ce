#pragma once

#include <span>

#include "src/communicator/group.hpp"

namespace fp8comm::detail {

/// Collective. An all-reduce with MAX, in place, that is one transfer. For `held`, see execute().
Work take_maximum(Communicator::Impl& group, std::string_view operation,
                  std::span<std::int32_t> values, Stream stream, MultiStreamBuffer* held = nullptr);

}  // namespace fp8comm::detail
