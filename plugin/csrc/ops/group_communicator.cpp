#include "plugin/csrc/ops/group_communicator.hpp"

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>

#include <utility>

#include "plugin/csrc/ops/encoding_scales.hpp"
#include "plugin/csrc/ops/streams.hpp"
#include "plugin/csrc/transport/group_transport.hpp"
#include "src/bridge/communicator.hpp"
#include "src/bridge/runtime.hpp"

namespace fp8comm::plugin {
namespace {

void lend_all(const Operand& operand, c10::Stream side) {
  for (const at::Tensor& tensor : tensors_of(operand)) lend(tensor, side);
}

}  // namespace

GroupCommunicator::GroupCommunicator(GroupPtr group, bool shares)
    : group_(std::make_shared<const GroupPtr>(std::move(group))) {
  const std::vector<at::Device> devices = (*group_)->getDeviceTypes();
  for (const at::Device device : devices) {
    auto* ours = dynamic_cast<Backend*>((*group_)->getBackend(device.type()).get());
    if (ours != nullptr && shares) shared_[device.type()] = {ours};
  }
  if (shared_.empty() || shared_.size() < devices.size()) {
    own_ = communicator_on(*group_);
    return;
  }
  primary_ = shared_.begin()->second.backend->primary_communicator();
  primary_->attach(group_);
}

Communicator& GroupCommunicator::core(at::Device device) {
  const auto found = shared_.find(device.type());
  if (found == shared_.end()) return any_core();
  auto& [backend, side] = found->second;
  if (!side) {
    side = backend->communicator_of(device);
    side->attach(group_);
  }
  return side->core();
}

c10::Stream GroupCommunicator::side_stream(at::Device device) {
  const auto known = side_streams_.find(device.index());
  if (known != side_streams_.end()) return known->second;
  return side_streams_.emplace(device.index(), make_side_stream(device)).first->second;
}

template <typename Collective>
Completion GroupCommunicator::run(const Operand* output, const Operand& x, bool async_op,
                                  Collective collective) {
  const at::Device device = tensors_of(x).front().device();
  const c10::DeviceGuard device_guard(device);
  c10::OptionalStreamGuard stream_guard;
  if (async_op && device.is_cuda() && can_use_side_stream(device)) {
    const c10::Stream side = side_stream(device);
    follow_current(side);
    lend_all(x, side);
    if (output != nullptr) lend_all(*output, side);
    stream_guard.reset_stream(side);
  }
  const Operand dense = contiguous(x);
  Completion completion(collective(core(device), dense, current_stream(device)), device);
  if (output == &x && copy_back(x, dense) && async_op) completion.extend();
  return completion;
}

Completion GroupCommunicator::all_gather(const Operand& whole, const Operand& x,
                                         const std::optional<Recipe>& recipe, int dim,
                                         const Sizes& sizes, bool overflows, bool async_op) {
  return run(&whole, x, async_op, [&](Communicator& on, const Operand& shard, Stream stream) {
    const GatherItem item{view_as<decltype(GatherItem::shard)>(shard),
                          view_as<decltype(GatherItem::whole)>(whole),
                          recipe,
                          dim,
                          sizes,
                          overflows};
    return on.all_gather(item, stream);
  });
}

void GroupCommunicator::all_gather_codes(const Scaled& whole, const at::Tensor& x, int dim,
                                         const Sizes& sizes) {
  const auto& [codes, scale, recipe] = whole;
  TORCH_CHECK_VALUE(bridge::has_one_group(recipe.scaling) && codes.numel() > 0,
                    "all_gather_codes: it takes tensor scaling, and a whole with elements");
  const c10::DeviceGuard guard(x.device());
  const at::Tensor amax = scale.new_empty({});
  const GatherItem item{ConstTensor(view_of(x)), view_of(whole), std::nullopt, dim, sizes};
  bridge::all_gather_with_amax(core(x.device()), item, amax.data_ptr<float>(),
                               current_stream(x.device()));
  write_encoding_scales(scale, amax, recipe);
}

Completion GroupCommunicator::broadcast(const Operand& x, const std::optional<Recipe>& recipe,
                                        int root, bool async_op) {
  const Operand* output = root == any_core().rank() ? nullptr : &x;
  return run(output, x, async_op, [&](Communicator& on, const Operand& dense, Stream stream) {
    const BroadcastItem item{view_as<decltype(BroadcastItem::tensor)>(dense), recipe};
    return on.broadcast(item, root, stream);
  });
}

Completion GroupCommunicator::all_to_all(const Operand& output, const Operand& x,
                                         const std::optional<Recipe>& recipe,
                                         const Sizes& output_sizes, const Sizes& input_sizes,
                                         bool overflows, bool async_op) {
  return run(&output, x, async_op, [&](Communicator& on, const Operand& input, Stream stream) {
    const AllToAllItem item{view_as<decltype(AllToAllItem::input)>(input),
                            view_as<decltype(AllToAllItem::output)>(output),
                            recipe,
                            input_sizes,
                            output_sizes,
                            overflows};
    return on.all_to_all(item, stream);
  });
}

Completion GroupCommunicator::reduce_scatter(const at::Tensor& output, const at::Tensor& x,
                                             const std::optional<Recipe>& recipe,
                                             std::string_view op, const Sizes& sizes,
                                             bool async_op) {
  const Operand written(output);
  return run(&written, x, async_op, [&](Communicator& on, const Operand& input, Stream stream) {
    const ReduceItem item{view_of(std::get<at::Tensor>(input)), view_of(output), recipe, sizes};
    return on.reduce_scatter(item, bridge::parse_reduce_op(op), stream);
  });
}

Completion GroupCommunicator::all_reduce(const at::Tensor& x, const std::optional<Recipe>& recipe,
                                         std::string_view op, bool async_op) {
  const Operand both(x);
  return run(&both, both, async_op, [&](Communicator& on, const Operand& dense, Stream stream) {
    const Tensor view = view_of(std::get<at::Tensor>(dense));
    return on.all_reduce(ReduceItem{view, view, recipe, {}}, bridge::parse_reduce_op(op), stream);
  });
}

Completion GroupCommunicator::all_reduce_list(const std::vector<at::Tensor>& tensors,
                                              const std::vector<std::optional<Recipe>>& recipes,
                                              std::string_view op) {
  TORCH_CHECK_VALUE(!tensors.empty() && tensors.size() == recipes.size(), "all_reduce: there are ",
                    tensors.size(), " tensors and ", recipes.size(), " recipes");
  const at::Device device = tensors.front().device();
  std::vector<ReduceItem> items;
  items.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    TORCH_CHECK_VALUE(tensors[i].device() == device && tensors[i].is_contiguous(),
                      "all_reduce: tensor ", i, " is not contiguous on ", device);
    const Tensor view = view_of(tensors[i]);
    items.push_back({view, view, recipes[i], {}});
  }
  const c10::DeviceGuard guard(device);
  return {core(device).all_reduce(items, bridge::parse_reduce_op(op), current_stream(device)),
          device};
}

void GroupCommunicator::all_reduce_max(const at::Tensor& values) {
  TORCH_CHECK_VALUE(values.scalar_type() == at::kInt && values.is_contiguous(),
                    "all_reduce_max: it takes contiguous int32s");
  const c10::DeviceGuard guard(values.device());
  const std::span int32s(static_cast<std::int32_t*>(address_of(values)), values.numel());
  bridge::all_reduce_max(core(values.device()), int32s, current_stream(values.device()));
}

}  // namespace fp8comm::plugin
