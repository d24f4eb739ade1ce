#pragma once

#include <map>
#include <optional>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <variant>
#include <vector>

#include "fp8comm/communicator.hpp"
#include "plugin/csrc/account.hpp"
#include "plugin/csrc/views.hpp"

namespace fp8comm::plugin {

using Operand = std::variant<at::Tensor, Scaled>;

/// The core's collectives on a process group, for contiguous tensors that are all on one device.
class GroupCommunicator {
 public:
  /// Collective.
  explicit GroupCommunicator(c10::intrusive_ptr<c10d::ProcessGroup> group);

  [[nodiscard]] Stats stats() const { return communicator_.stats(); }

  /// Runs on the current stream or, with `async_op` on CUDA, after it on a side stream. Either way
  /// the caller may drop its tensors at once.
  Work all_gather(const Operand& whole, const Operand& shard, const std::optional<Recipe>& recipe,
                  int dim, std::vector<std::int64_t> sizes, bool async_op);

 private:
  c10::Stream side_stream(at::Device device);

  Communicator communicator_;
  std::map<c10::DeviceIndex, c10::Stream> side_streams_;
  Account account_{[this] { return stats(); }};
};

}  // namespace fp8comm::plugin
