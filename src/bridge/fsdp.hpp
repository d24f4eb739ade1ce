#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "fp8comm/fsdp.hpp"

// The part of the bridge (see runtime.hpp) for a framework that has an FSDP of its own: the two
// collectives of a unit, on the framework's memory. The framework checks the pointers, and keeps
// the communicators alive. Errors name the unit.

namespace fp8comm::bridge {

struct WeightRecipes {
  Recipe decoded;
  Recipe kept;  ///< For the parameters with keep_fp8.
};

/// A unit's weights that have been sent and not yet decoded. It owns their buffer and their scales,
/// and frees neither before every stream that has used them is done.
struct PendingWeights {
  struct State;

  std::shared_ptr<const State> state;
  Stream stream;  ///< The one that start() was given.
};

/// Where an unsharded parameter goes.
struct Whole {
  void* data = nullptr;
  void* scale = nullptr;  ///< For a parameter with keep_fp8. If it is null, only codes are written.
};

/// The all-gather of a unit's weights, planned once, in two steps that may run on different
/// streams. Each list of pointers has one for each parameter.
class WeightGather {
 public:
  WeightGather(Communicator& communicator, std::string unit,
               std::span<const fsdp::Parameter> parameters, const WeightRecipes& recipes);

  /// Collective. Takes the scales from the shards as they are now, casts and sends. A caller that
  /// finishes at once, on `stream`, gives its `wholes`, so that peer memory can decode into them.
  [[nodiscard]] PendingWeights start(std::span<void* const> shards, Stream stream,
                                     std::span<const Whole> wholes = {}) const;

  /// Decodes the parameters without keep_fp8, and copies the others.
  void finish(const PendingWeights& pending, std::span<const Whole> wholes, Stream stream) const;

  /// With `tensor` scaling: lends `read` the table of the whole parameters' largest magnitudes,
  /// for work that it queues on `stream`. The table is on that stream's device.
  void read_amaxes(const PendingWeights& pending, Stream stream,
                   const std::function<void(std::span<const float>)>& read) const;
  /// A parameter's place in that table.
  [[nodiscard]] std::int64_t amax_index(std::size_t parameter) const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

/// The reduce-scatter of a unit's gradients.
class GradientScatter {
 public:
  GradientScatter(Communicator& communicator, std::string unit,
                  std::span<const fsdp::Parameter> parameters, const Recipe& recipe);

  /// Collective. `output` holds the shards of the parameters numbered in `present`, each padded to
  /// the length of rank 0's, and `input` holds one such row for each rank. Both have one dtype,
  /// which is f32, bf16 or f16. The sums are divided by `divisor`.
  void run(std::span<const std::size_t> present, const ConstTensor& input, const Tensor& output,
           float divisor, Stream stream) const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

// The bytes that all ranks together send in one of the collectives above. These follow the calls'
// own plans, and send nothing. A byte counts once for each rank that receives it.

std::size_t unshard_bytes(std::span<const fsdp::Parameter> parameters, int ranks,
                          const WeightRecipes& recipes);
/// Each gradient has its parameter's `dtype`.
std::size_t reduce_scatter_bytes(std::span<const fsdp::Parameter> parameters, int ranks,
                                 const Recipe& recipe);

}  // namespace fp8comm::bridge
