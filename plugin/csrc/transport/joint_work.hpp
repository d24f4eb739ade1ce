#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

namespace fp8comm::plugin {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

/// One handle on several calls. Skips null ones, and is null if that leaves none.
WorkPtr join_works(std::vector<WorkPtr> works);

}  // namespace fp8comm::plugin
