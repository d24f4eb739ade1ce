#pragma once

#include <functional>
#include <vector>

#include "fp8comm/allocator.hpp"
#include "src/plan/plan.hpp"
#include "src/transport/peer/link.hpp"

// Runs any plan. The stream's device must be current.

namespace fp8comm::detail {

/// The memory of a tensor. `scales` is null for a plain one, and for a scaled output whose scales
/// are not wanted.
struct TensorPointers {
  const void* data = nullptr;
  const void* scales = nullptr;
};

/// All that differs between two runs of one plan.
struct Bindings {
  void add(TensorPointers input, TensorPointers output);

  std::vector<std::byte*> tensors;  ///< Buffer::tensor.
  std::vector<std::byte*> held;     ///< Buffer::held.
  /// What the header holds besides the plan's own, such as a hash of the tensors' names.
  std::uint64_t tag = 0;

  // The communicator fills in the rest.
  std::byte* workspace = nullptr;
  Allocator* allocator = nullptr;
  Frame frame;
  std::uint64_t rng_key = 0;   ///< Sets this call's random numbers apart from other calls'.
  std::uint64_t rng_rank = 0;  ///< And from other ranks'.
};

struct Links {
  Transport& transport;
  peer::Link* peer_memory;  ///< Null unless the plan uses it.
  /// Called just before each stage's transfer.
  std::function<void(const Stage&)> on_transfer;
};

/// Queues the plan's phases on the call's stream.
void start(const Plan& plan, const Bindings& bindings, const Links& links, const Call& call);

/// Queues Plan::finish. `stream` must already follow what start() queued.
void finish(const Plan& plan, const Bindings& bindings, Stream stream);

}  // namespace fp8comm::detail
