#pragma once

#include <optional>
#include <vector>

#include "plugin/csrc/transport/joint_work.hpp"

namespace fp8comm::plugin {

/// A handle that ends with `work`, but whose result and future hold `outputs`, where the call was
/// made on byte views of them or on other buffers. Null stays null.
WorkPtr retype(WorkPtr work, std::vector<at::Tensor> outputs,
               std::optional<c10d::OpType> type = std::nullopt);

}  // namespace fp8comm::plugin
