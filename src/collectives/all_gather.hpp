#pragma once

#include <span>

#include "src/communicator/group.hpp"

namespace fp8comm::detail {

/// Communicator::all_gather. With `amax` there is one item, which has elements and is quantized by
/// `tensor` scaling; every rank then gets its largest magnitude there.
Work all_gather(Communicator::Impl& group, std::span<const GatherItem> items, Stream stream,
                float* amax = nullptr);

}  // namespace fp8comm::detail
