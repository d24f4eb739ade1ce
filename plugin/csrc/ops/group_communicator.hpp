#pragma once

#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "plugin/csrc/backend/backend.hpp"
#include "plugin/csrc/ops/completion.hpp"
#include "plugin/csrc/ops/operand.hpp"
#include "plugin/csrc/ops/stats_source.hpp"

namespace fp8comm::plugin {

/// The core's collectives on a process group, for tensors that are all on one device. Only `x` may
/// be other than contiguous.
///
/// Each runs on the current stream or, with `async_op` on CUDA, after it on a side stream. Either
/// way the caller may drop its tensors at once.
class GroupCommunicator {
 public:
  using Sizes = std::vector<std::int64_t>;

  /// Collective. Where `group` has backend "fp8", it uses the backend's own core communicators,
  /// unless it is told not to share them. For other backends it makes one.
  GroupCommunicator(GroupPtr group, bool shares);

  /// For tensors on `device`. The first call for the CPU may connect Gloo, and is then collective.
  [[nodiscard]] Communicator& core(at::Device device);
  /// For counters and settings. It connects nothing.
  [[nodiscard]] Communicator& any_core() { return own_ ? *own_ : primary_->core(); }
  /// It leaves out the counters of shared communicators, which the backend reports.
  [[nodiscard]] Stats stats() const { return own_ ? own_->stats() : Stats(); }

  Completion all_gather(const Operand& whole, const Operand& x, const std::optional<Recipe>& recipe,
                        int dim, const Sizes& sizes, bool overflows, bool async_op);
  /// On the current stream, of a contiguous `x` and with `tensor` scaling. The whole's scale is
  /// then the one that encodes, as write_encoding_scales() gives it.
  void all_gather_codes(const Scaled& whole, const at::Tensor& x, int dim, const Sizes& sizes);
  Completion broadcast(const Operand& x, const std::optional<Recipe>& recipe, int root,
                       bool async_op);
  Completion all_to_all(const Operand& output, const Operand& x,
                        const std::optional<Recipe>& recipe, const Sizes& output_sizes,
                        const Sizes& input_sizes, bool overflows, bool async_op);
  Completion reduce_scatter(const at::Tensor& output, const at::Tensor& x,
                            const std::optional<Recipe>& recipe, std::string_view op,
                            const Sizes& sizes, bool async_op);
  Completion all_reduce(const at::Tensor& x, const std::optional<Recipe>& recipe,
                        std::string_view op, bool async_op);
  /// In place and on the current stream, of contiguous tensors with a recipe each, or none.
  Completion all_reduce_list(const std::vector<at::Tensor>& tensors,
                             const std::vector<std::optional<Recipe>>& recipes,
                             std::string_view op);
  /// In place and on the current stream, of contiguous int32s. It takes one collective.
  void all_reduce_max(const at::Tensor& values);

 private:
  /// Runs `collective(core, contiguous x, stream)`, which writes to `output` if there is one. An
  /// output that is `x` itself gets what was written to the contiguous x.
  template <typename Collective>
  Completion run(const Operand* output, const Operand& x, bool async_op, Collective collective);

  c10::Stream side_stream(at::Device device);

  /// One type of device that backend "fp8" serves. `side` is null until the first use.
  struct Shared {
    Backend* backend;
    std::shared_ptr<SideCommunicator> side;
  };

  std::shared_ptr<const GroupPtr> group_;
  std::map<at::DeviceType, Shared> shared_;
  // Exactly one of these two is set.
  std::optional<Communicator> own_;
  std::shared_ptr<SideCommunicator> primary_;
  std::map<c10::DeviceIndex, c10::Stream> side_streams_;
  StatsSource stats_source_{[this] { return stats(); }};
};

}  // namespace fp8comm::plugin
