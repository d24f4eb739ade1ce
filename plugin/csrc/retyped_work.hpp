#pragma once

#include <vector>

#include "plugin/csrc/joint_work.hpp"

namespace fp8comm::plugin {

/// The handle of a call that was made on byte views of `outputs`. Its result and its future hold
/// the outputs themselves, whose bytes would otherwise be taken for integers. Null stays null.
WorkPtr retype(WorkPtr work, std::vector<at::Tensor> outputs);

}  // namespace fp8comm::plugin
