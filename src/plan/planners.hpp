#pragma once

#include <span>

#include "src/plan/builder.hpp"
#include "src/plan/gather_layout.hpp"
#include "src/plan/hops.hpp"

// One planner for each pattern of traffic. Each appends phases to a plan.

namespace fp8comm::detail {

/// An all-gather of the inputs into the outputs, or a broadcast if the call has a root. With `amax`
/// there is one item with `tensor` scaling, and its largest magnitude is written there too.
void plan_gather(PlanBuilder& plan, const CallSpec& spec, Address amax = {});

// The steps of a gather, for one that keeps its table and its messages between calls.

/// Adds a phase that fills the batch's table at `amax_table`.
void measure_gather(PlanBuilder& plan, std::span<const TensorSpec> items, const GatherBatch& batch,
                    Address amax_table);
/// Adds the step that packs this rank's message, and the hop's transfers.
void send_gather(PlanBuilder& plan, const CallSpec& spec, const ChunkLayout& chunk, const Hop& hop,
                 Address amax_table);
step::Unpack unpack_gather(const CallSpec& spec, const ChunkLayout& chunk, const Hop& hop);

void plan_all_to_all(PlanBuilder& plan, const CallSpec& spec, bool has_equal_slices);

struct ReduceRule {
  ReduceOp op = ReduceOp::sum;
  float divisor = 1;
  bool shares_results = false;  ///< All ranks gather the results.
  /// Without one all items are plain. With one they are summed in f32, and some may be of a wide
  /// type that travels as it is.
  bool has_header = true;
  bool accumulates = false;  ///< Results are added to the outputs. Needs a header, and no sharing.
};

/// Sends each slice of the inputs to its owner, who reduces it.
void plan_reduction(PlanBuilder& plan, std::span<const TensorSpec> items, const ReduceRule& rule);

/// For each scaled output without elements.
void plan_empty_scales(PlanBuilder& plan, std::span<const TensorSpec> items);

}  // namespace fp8comm::detail
