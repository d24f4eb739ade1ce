#include <algorithm>
#include <torch/csrc/distributed/c10d/Utils.hpp>
#include <utility>

#include "plugin/csrc/backend/backend.hpp"
#include "plugin/csrc/backend/compression.hpp"
#include "plugin/csrc/backend/done_work.hpp"
#include "plugin/csrc/backend/retyped_work.hpp"

namespace fp8comm::plugin {
namespace {

/// All the one-byte floats in one message.
std::vector<SentBytes> to_one(const Tensors& tensors, std::int64_t peer) {
  std::int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    if (is_byte_float(tensor.scalar_type())) bytes += tensor.numel();
  }
  return {{bytes, static_cast<int>(peer)}};
}

std::vector<SentBytes> to_each(const std::vector<std::int64_t>& counts) {
  std::vector<SentBytes> messages;
  messages.reserve(counts.size());
  for (int peer = 0; peer < std::ssize(counts); ++peer) messages.push_back({counts[peer], peer});
  return messages;
}

/// The elements for each rank in the tensor form of an all-to-all.
std::vector<std::int64_t> split_counts(const at::Tensor& tensor, std::vector<std::int64_t> sizes,
                                       int ranks) {
  c10d::checkSplitSizes(sizes, tensor, ranks);
  if (sizes.empty()) sizes.assign(ranks, tensor.size(0) / ranks);
  for (std::int64_t& size : sizes) size *= c10::multiply_integers(tensor.sizes().slice(1));
  return sizes;
}

Request gathering(std::vector<Item> items, bool listed, const c10d::AllgatherOptions& options) {
  return {.collective = Collective::all_gather,
          .items = std::move(items),
          .async_op = options.asyncOp,
          .listed = listed};
}

void check_same_formats(const Tensors& outputs, const Tensors& inputs) {
  // Lists of unequal length are left for the side to refuse.
  for (std::size_t i = 0; i < std::min(outputs.size(), inputs.size()); ++i) {
    check_same_format("all_gather", {&outputs[i], 1}, {&inputs[i], 1});
  }
}

#ifndef FP8COMM_GLOO_HAS_alltoall
WorkPtr alltoall_in_one_buffer(c10d::Backend& gloo, const Tensors& outputs, const Tensors& inputs,
                               const c10d::AllToAllOptions& options) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  at::Tensor input = joined(inputs);
  at::Tensor output = result_buffer_for(outputs);
  std::vector<std::int64_t> sent = element_counts(inputs);
  std::vector<std::int64_t> received = element_counts(outputs);
  gloo.alltoall_base(output, input, received, sent, options)->wait();
  copy_result(output, outputs);
  return done_work(c10d::OpType::ALLTOALL, outputs);
}
#endif

}  // namespace

template <typename Call>
WorkPtr Backend::move_by(const Tensors& own, const Tensors& outputs,
                         c10::function_ref<std::vector<SentBytes>()> sent, Call call, Among among) {
  const auto is_fp8 = [](const at::Tensor& tensor) { return is_byte_float(tensor.scalar_type()); };
  if (std::ranges::none_of(own, is_fp8)) return pass(first(own), call, among);
  SideCommunicator& core = communicator_for(own[0], among);
  WorkPtr work = pass(own[0], call, among);
  core.count(sent());
  return retype(std::move(work), outputs);
}

template <typename Call>
WorkPtr Backend::gather_by(const Tensors& inputs, const Tensors& outputs,
                           c10::function_ref<Request()> describe, Call call) {
  const auto exactly = [&] {
    return move_by(inputs, outputs, [&] { return to_one(inputs, SentBytes::kToAll); }, call);
  };
  return is_compressing() ? route(describe(), exactly) : exactly();
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& options) {
  const Tensors all = flatten(outputs);
  check_same_format("all_gather", all, inputs);
  auto to = as_bytes(outputs);
  auto from = as_bytes(inputs);
  return gather_by(
      inputs, all, [&] { return gathering({{inputs, all}}, true, options); },
      [&](auto& side) { return side.allgather(to, from, options); });
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  check_same_format("all_gather", {&output, 1}, {&input, 1});
  auto to = as_bytes(output);
  auto from = as_bytes(input);
  return gather_by(
      {input}, {output}, [&] { return gathering(pair_up({output}, {input}), false, options); },
      [&](auto& side) { return side._allgather_base(to, from, options); });
}

WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  for (const Tensors& list : outputs) check_same_formats(list, inputs);
  auto to = as_bytes(outputs);
  auto from = as_bytes(inputs);
  const auto describe = [&] {
    std::vector<Item> items;
    for (const at::Tensor& input : inputs) items.push_back({{input}, {}});
    for (const Tensors& list : outputs) {
      const std::vector<Item> of_rank = pair_up(list, inputs);
      for (std::size_t i = 0; i < items.size(); ++i) {
        items[i].outputs.push_back(of_rank[i].outputs[0]);
      }
    }
    return gathering(std::move(items), true, options);
  };
  return gather_by(inputs, flatten(outputs), describe,
                   [&](auto& side) { return side.allgather_coalesced(to, from, options); });
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  check_same_formats(outputs, inputs);
  auto to = as_bytes(outputs);
  auto from = as_bytes(inputs);
  return gather_by(
      inputs, outputs, [&] { return gathering(pair_up(outputs, inputs), false, options); },
      [&](auto& side) { return side.allgather_into_tensor_coalesced(to, from, options); });
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  auto bytes = as_bytes(tensors);
  const auto sent = [&] {
    return options.rootRank == getRank() ? to_one(tensors, SentBytes::kToAll)
                                         : std::vector<SentBytes>();
  };
  return move_by(tensors, tensors, sent,
                 [&](auto& side) { return side.broadcast(bytes, options); });
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const Tensors all = flatten(outputs);
  check_same_format("gather", all, inputs);
  auto to = as_bytes(outputs);
  auto from = as_bytes(inputs);
  return move_by(
      inputs, all, [&] { return to_one(inputs, options.rootRank); },
      [&](auto& side) { return side.gather(to, from, options); });
}

#ifdef FP8COMM_C10D_HAS_gather_into_tensor
WorkPtr Backend::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                    const c10d::GatherOptions& options) {
  if (options.rootRank == getRank()) check_same_format("gather", {&output, 1}, {&input, 1});
  auto to = as_bytes(output);
  auto from = as_bytes(input);
  return move_by(
      {input}, {output}, [&] { return to_one({input}, options.rootRank); },
      [&](auto& side) { return side.gather_into_tensor(to, from, options); });
}
#endif

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ScatterOptions& options) {
  const Tensors all = flatten(inputs);
  check_same_format("scatter", outputs, all);
  auto to = as_bytes(outputs);
  auto from = as_bytes(inputs);
  return move_by(
      outputs, outputs, [&] { return to_each(element_counts(all)); },
      [&](auto& side) { return side.scatter(to, from, options); });
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  TORCH_CHECK_VALUE(std::ssize(inputs) == getSize() && std::ssize(outputs) == getSize(),
                    "all_to_all: there are ", inputs.size(), " inputs and ", outputs.size(),
                    " outputs; it takes one of each for each of ", getSize(), " ranks");
  check_same_format("all_to_all", outputs, inputs);
  auto to = as_bytes(outputs);
  auto from = as_bytes(inputs);
  const auto call = [&](c10d::Backend& side) {
#ifndef FP8COMM_GLOO_HAS_alltoall
    if (from[0].is_cpu()) return alltoall_in_one_buffer(side, to, from, options);
#endif
    return side.alltoall(to, from, options);
  };
  const auto exactly = [&] {
    return move_by(inputs, outputs, [&] { return to_each(element_counts(inputs)); }, call);
  };
  if (!is_compressing()) return exactly();
  return route({.collective = Collective::all_to_all,
                .items = {{inputs, outputs}},
                .async_op = options.asyncOp,
                .listed = true,
                .sent = element_counts(inputs),
                .received = element_counts(outputs)},
               exactly);
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<int64_t>& output_sizes,
                               std::vector<int64_t>& input_sizes,
                               const c10d::AllToAllOptions& options) {
  check_same_format("all_to_all", {&output, 1}, {&input, 1});
  auto to = as_bytes(output);
  auto from = as_bytes(input);
  const auto exactly = [&] {
    return move_by(
        {input}, {output}, [&] { return to_each(split_counts(input, input_sizes, getSize())); },
        [&](auto& side) {
          return side.alltoall_base(to, from, output_sizes, input_sizes, options);
        });
  };
  if (!is_compressing()) return exactly();
  return route({.collective = Collective::all_to_all,
                .items = pair_up({output}, {input}),
                .async_op = options.asyncOp,
                .sent = split_counts(input, input_sizes, getSize()),
                .received = split_counts(output, output_sizes, getSize())},
               exactly);
}

template <typename Call>
WorkPtr Backend::transfer_by(const Tensors& tensors, std::optional<int> destination, Call call) {
  auto bytes = as_bytes(tensors);
  WorkPtr work = move_by(
      tensors, tensors,
      [&] { return destination ? to_one(tensors, *destination) : std::vector<SentBytes>(); },
      [&](auto& side) { return call(side, bytes); }, Among::two_ranks);
  // Gloo's handle takes one wait, which is endCoalescing()'s. NCCL returns none here either.
  return coalescing_of(*this) != nullptr && tensors.front().is_cpu() ? nullptr : work;
}

WorkPtr Backend::send(Tensors& tensors, int destination, int tag) {
  return transfer_by(tensors, destination, [&](auto& side, Tensors& bytes) {
    return side.send(bytes, destination, tag);
  });
}

WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  return transfer_by(tensors, std::nullopt,
                     [&](auto& side, Tensors& bytes) { return side.recv(bytes, source, tag); });
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return transfer_by(tensors, std::nullopt,
                     [&](auto& side, Tensors& bytes) { return side.recvAnysource(bytes, tag); });
}

}  // namespace fp8comm::plugin
