#include <algorithm>
#include <utility>

#include "plugin/csrc/backend/backend.hpp"
#include "plugin/csrc/backend/compression.hpp"

namespace fp8comm::plugin {
namespace {

template <typename Options>
Request reduction(Collective collective, std::vector<Item> items, const Options& options) {
  Request request{.collective = collective, .async_op = options.asyncOp, .op = options.reduceOp};
  request.items = std::move(items);
  return request;
}

}  // namespace

template <typename Call>
WorkPtr Backend::reduce_by(const Tensors& inputs, c10::function_ref<Request()> describe,
                           Call call) {
  const auto exactly = [&] { return pass(first(inputs), call); };
  const auto is_narrow = [](const at::Tensor& input) { return input.itemsize() == 1; };
  if (!is_compressing() && std::ranges::none_of(inputs, is_narrow)) return exactly();
  return route(describe(), exactly);
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return reduce_by(
      tensors, [&] { return reduction(Collective::all_reduce, {{tensors, tensors}}, options); },
      [&](auto& side) { return side.allreduce(tensors, options); });
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return reduce_by(
      tensors, [&] { return reduction(Collective::all_reduce, {{tensors, tensors}}, options); },
      [&](auto& side) { return side.allreduce_sparse(tensors, options); });
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& options) {
  return reduce_by(
      tensors,
      [&] { return reduction(Collective::all_reduce, pair_up(tensors, tensors), options); },
      [&](auto& side) { return side.allreduce_coalesced(tensors, options); });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const auto describe = [&] {
    Request request = reduction(Collective::reduce, {{tensors, tensors}}, options);
    request.root = static_cast<int>(options.rootRank);
    return request;
  };
  return reduce_by(tensors, describe, [&](auto& side) { return side.reduce(tensors, options); });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& options) {
  const auto describe = [&] {
    Request request = reduction(Collective::reduce_scatter, {{flatten(inputs), outputs}}, options);
    request.listed = true;
    return request;
  };
  return reduce_by(outputs, describe,
                   [&](auto& side) { return side.reduce_scatter(outputs, inputs, options); });
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  return reduce_by(
      {input},
      [&] { return reduction(Collective::reduce_scatter, pair_up({output}, {input}), options); },
      [&](auto& side) { return side._reduce_scatter_base(output, input, options); });
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  return reduce_by(
      inputs,
      [&] { return reduction(Collective::reduce_scatter, pair_up(outputs, inputs), options); },
      [&](auto& side) { return side.reduce_scatter_tensor_coalesced(outputs, inputs, options); });
}

}  // namespace fp8comm::plugin
