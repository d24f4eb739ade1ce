#include "plugin/csrc/transport/coalescing.hpp"

#include <map>
#include <utility>

namespace fp8comm::plugin {
namespace {

thread_local std::map<const c10d::Backend*, Coalescing> coalescing_blocks;
thread_local std::vector<std::function<WorkPtr()>> calls_put_off;

}  // namespace

void begin_coalescing(const c10d::Backend& backend) {
  const bool is_new = coalescing_blocks.try_emplace(&backend).second;
  TORCH_CHECK(is_new, "backend \"fp8\": coalescing has started already");
}

std::vector<WorkPtr> end_coalescing(const c10d::Backend& backend) {
  const auto entry = coalescing_blocks.extract(&backend);
  TORCH_CHECK(entry, "backend \"fp8\": coalescing has not started on this thread");
  std::vector<std::function<WorkPtr()>> calls;
  if (!is_coalescing()) calls.swap(calls_put_off);
  Coalescing& block = entry.mapped();
  std::vector<WorkPtr> works = std::move(block.on_cpu);
  if (block.nccl != nullptr) works.push_back(block.nccl->endCoalescing());
  for (const auto& call : calls) works.push_back(call());
  return works;
}

Coalescing* coalescing_of(const c10d::Backend& backend) {
  const auto found = coalescing_blocks.find(&backend);
  return found == coalescing_blocks.end() ? nullptr : &found->second;
}

bool is_coalescing() { return !coalescing_blocks.empty(); }

void after_coalescing(std::function<WorkPtr()> call) { calls_put_off.push_back(std::move(call)); }

}  // namespace fp8comm::plugin
