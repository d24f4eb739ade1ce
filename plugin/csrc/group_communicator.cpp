#include "plugin/csrc/group_communicator.hpp"

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <utility>

#include "plugin/csrc/group_transport.hpp"
#include "plugin/csrc/streams.hpp"
#include "plugin/csrc/torch_allocator.hpp"
#include "src/collectives/make_communicator.hpp"

namespace fp8comm::plugin {
namespace {

Communicator connect(c10::intrusive_ptr<c10d::ProcessGroup> group) {
  const Options options = detail::resolve({.allocator = torch_allocator()});
  return detail::make_communicator(make_group_transport(std::move(group)), options);
}

const at::Tensor& data_of(const Operand& operand) {
  const auto* scaled = std::get_if<Scaled>(&operand);
  return scaled != nullptr ? std::get<0>(*scaled) : std::get<at::Tensor>(operand);
}

void lend_all(const Operand& operand, c10::Stream side) {
  lend(data_of(operand), side);
  if (const auto* scaled = std::get_if<Scaled>(&operand)) lend(std::get<1>(*scaled), side);
}

template <typename View>
View view_as(const Operand& operand) {
  return std::visit([](const auto& tensors) { return View(view_of(tensors)); }, operand);
}

}  // namespace

GroupCommunicator::GroupCommunicator(c10::intrusive_ptr<c10d::ProcessGroup> group)
    : communicator_(connect(std::move(group))) {}

c10::Stream GroupCommunicator::side_stream(at::Device device) {
  const auto known = side_streams_.find(device.index());
  if (known != side_streams_.end()) return known->second;
  return side_streams_.emplace(device.index(), make_side_stream(device)).first->second;
}

Work GroupCommunicator::all_gather(const Operand& whole, const Operand& shard,
                                   const std::optional<Recipe>& recipe, int dim,
                                   std::vector<std::int64_t> sizes, bool async_op) {
  const GatherItem item{view_as<decltype(GatherItem::shard)>(shard),
                        view_as<decltype(GatherItem::whole)>(whole), recipe, dim, std::move(sizes)};
  const at::Device device = data_of(shard).device();
  const c10::DeviceGuard device_guard(device);
  c10::OptionalStreamGuard stream_guard;
  if (async_op && device.is_cuda()) {
    const c10::Stream side = side_stream(device);
    follow_current(side);
    lend_all(shard, side);
    lend_all(whole, side);
    stream_guard.reset_stream(side);
  }
  return communicator_.all_gather(item, current_stream(device));
}

}  // namespace fp8comm::plugin
