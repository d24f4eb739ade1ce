#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plugin/csrc/ops/group_communicator.hpp"
#include "src/bridge/fsdp.hpp"

// The two collectives of an FSDP unit, on FSDP2's tensors. These classes check the tensors.

namespace fp8comm::plugin {

using SharedCommunicator = std::shared_ptr<GroupCommunicator>;

/// The dtype that the core is told. One that the kernels cannot cast is only copied, so an integer
/// of the same width stands in for it. If there is none, u8 does, with one more dimension.
DType wire_dtype_of(at::ScalarType dtype);

struct FsdpParameter {
  /// `exemption` is the reason to keep it exact, or empty.
  FsdpParameter(std::string name, Shape shape, int dim, at::ScalarType shard_type,
                at::ScalarType whole_type, const std::string& exemption, bool keep_fp8,
                std::vector<SharedCommunicator> amax_peers);

  fsdp::Parameter core;
  at::ScalarType shard_dtype;
  at::ScalarType dtype;
  std::vector<SharedCommunicator> peers;  ///< The owners of `core`'s amax_peers.
};

std::vector<fsdp::Parameter> cores_of(const std::vector<FsdpParameter>& parameters);

/// What both collectives hold.
class UnitCollective {
 protected:
  UnitCollective(SharedCommunicator communicator, at::Device device, std::string unit,
                 std::vector<FsdpParameter> parameters);

  /// The start of a dense tensor that holds `bytes` or more on `device`.
  [[nodiscard]] void* address(const at::Tensor& tensor, std::size_t bytes, at::Device device,
                              std::string_view what) const;

  SharedCommunicator owner_;
  Communicator& communicator_;
  std::string unit_;
  std::vector<FsdpParameter> parameters_;
};

class WeightGather : UnitCollective {
 public:
  /// By the number of a parameter with keep_fp8, the tensor that gets its scales, if one should.
  using Scales = std::map<std::size_t, at::Tensor>;

  /// `kept` is the recipe of the parameters with keep_fp8, if they have their own.
  WeightGather(SharedCommunicator communicator, at::Device device, std::string unit,
               std::vector<FsdpParameter> parameters, const Recipe& recipe,
               const std::optional<Recipe>& kept);

  /// Collective, on `stream` or else the current one. Shards may end in padding. A caller on the
  /// current stream that finishes at once may give its `outputs`, which peer memory decodes into.
  [[nodiscard]] bridge::PendingWeights start(const std::vector<at::Tensor>& shards,
                                             std::optional<c10::Stream> stream,
                                             const std::vector<at::Tensor>& outputs,
                                             const Scales& scales) const;

  /// On the current stream. Allocates the storages that were freed. With keep_fp8 an output gets
  /// the codes.
  void finish(const bridge::PendingWeights& pending, const std::vector<at::Tensor>& outputs,
              const Scales& scales) const;

  /// With `tensor` scaling, on the current stream: fills the vector `scales` with the multipliers
  /// that encoded the parameters with keep_fp8. Each has the place that scale_index() gives.
  void write_scales(const bridge::PendingWeights& pending, const at::Tensor& scales) const;
  [[nodiscard]] std::int64_t scale_index(std::size_t i) const { return gather_.amax_index(i); }

  [[nodiscard]] bool wants_peer_memory() const {
    return *bridge::options_of(communicator_).peer_memory;
  }

 private:
  void require_one_each(const std::vector<at::Tensor>& tensors, std::string_view what) const;
  [[nodiscard]] std::vector<bridge::Whole> wholes_in(const std::vector<at::Tensor>& outputs,
                                                     const Scales& scales, at::Device device) const;

  Recipe kept_;
  bridge::WeightGather gather_;
  std::vector<std::size_t> shard_bytes_;
};

class GradientScatter : UnitCollective {
 public:
  GradientScatter(SharedCommunicator communicator, at::Device device, std::string unit,
                  std::vector<FsdpParameter> parameters, const Recipe& recipe)
      : UnitCollective(std::move(communicator), device, std::move(unit), std::move(parameters)),
        scatter_(communicator_, unit_, cores_of(parameters_), recipe) {}

  /// Collective, on the current stream. `x` has a row for each rank, which like `output` holds the
  /// padded shards of the parameters numbered in `present`.
  void run(const at::Tensor& output, const at::Tensor& x, const std::vector<std::size_t>& present,
           float divisor) const;

 private:
  bridge::GradientScatter scatter_;
};

}  // namespace fp8comm::plugin
