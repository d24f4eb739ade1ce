#pragma once

#include <functional>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "plugin/csrc/joint_work.hpp"

// While a thread has an NCCL group open, NCCL launches none of its calls, on any communicator. A
// collective of the core would then decode a message that has not been sent.

namespace fp8comm::plugin {

void open_nccl_group(c10d::Backend& nccl);

/// Returns the group's work and, if it was the thread's outermost, those of the calls put off.
std::vector<WorkPtr> close_nccl_group(c10d::Backend& nccl);

bool in_nccl_group();

/// Puts `call` off until the thread's outermost group has closed.
void after_nccl_group(std::function<WorkPtr()> call);

}  // namespace fp8comm::plugin
