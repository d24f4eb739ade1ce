#include "plugin/csrc/nccl_group.hpp"

#include <utility>

namespace fp8comm::plugin {
namespace {

thread_local int open_groups = 0;
thread_local std::vector<std::function<WorkPtr()>> calls_put_off;

}  // namespace

void open_nccl_group(c10d::Backend& nccl) {
  nccl.startCoalescing();
  ++open_groups;
}

std::vector<WorkPtr> close_nccl_group(c10d::Backend& nccl) {
  std::vector<std::function<WorkPtr()>> calls;
  if (--open_groups == 0) calls.swap(calls_put_off);
  std::vector<WorkPtr> works{nccl.endCoalescing()};
  for (const auto& call : calls) works.push_back(call());
  return works;
}

bool in_nccl_group() { return open_groups > 0; }

void after_nccl_group(std::function<WorkPtr()> call) { calls_put_off.push_back(std::move(call)); }

}  // namespace fp8comm::plugin
