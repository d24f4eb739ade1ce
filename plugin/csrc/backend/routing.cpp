// Chooses between the core and a side for each call, and holds the calls that have no tensors.

#include <algorithm>
#include <utility>

#include "plugin/csrc/backend/backend.hpp"
#include "plugin/csrc/backend/compression.hpp"
#include "plugin/csrc/backend/recipe_choice.hpp"

namespace fp8comm::plugin {

WorkPtr Backend::route(Request request, c10::function_ref<WorkPtr()> exactly) {
  if (request.items.empty() || is_own_traffic()) return exactly();
  const at::Tensor sample = request.sample();
  std::vector<std::string_view> fallbacks;
  const auto block = getSize() > 1 ? compression_of(*this, name_of(request.collective)) : nullptr;
  if (block) {
    const auto max_among_ranks = [&](const auto& values) {
      return communicator_for(sample).max_among_ranks(values);
    };
    fallbacks = choose_recipes(request, *block, getSize(), max_among_ranks);
  }
  const bool taken = std::ranges::any_of(
      request.items, [&](const Item& item) { return request.needs_core(item); });
  if (!taken && fallbacks.empty()) return exactly();

  SideCommunicator& core = communicator_for(sample);
  WorkPtr work = taken ? core.run(std::move(request)) : exactly();
  core.count_fallbacks(fallbacks);
  Coalescing* coalescing = coalescing_of(*this);
  if (coalescing != nullptr && taken && sample.is_cpu()) coalescing->on_cpu.push_back(work);
  return work;
}

void Backend::startCoalescing() { begin_coalescing(*this); }

WorkPtr Backend::endCoalescing() { return join_works(end_coalescing(*this)); }

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  // The dispatcher drops options.device on its way here, so its choice is made again.
  if (cuda_ && !options.device_ids.empty()) {
    const auto index = static_cast<c10::DeviceIndex>(options.device_ids.front());
    return nccl_on({at::kCUDA, index})->barrier(options);
  }
  return (cuda_ && bound_gpu() ? nccl() : gloo())->barrier(options);
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) {
  const bool has_timeout = options.timeout != c10d::kUnsetTimeout;
  gloo(has_timeout ? std::optional(options.timeout) : std::nullopt)
      ->monitoredBarrier(options, wait_all_ranks);
}

}  // namespace fp8comm::plugin
