#pragma once

#include <vector>

#include "plugin/csrc/transport/joint_work.hpp"

namespace fp8comm::plugin {

/// The handle of a call on the CPU that has already written `outputs`.
WorkPtr done_work(c10d::OpType type, std::vector<at::Tensor> outputs);

}  // namespace fp8comm::plugin
