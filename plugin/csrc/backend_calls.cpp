#include <algorithm>
#include <utility>

#include "plugin/csrc/backend.hpp"
#include "plugin/csrc/retyped_work.hpp"

namespace fp8comm::plugin {
namespace {

const at::Tensor& first(const Backend::Tensors& tensors) {
  TORCH_CHECK_VALUE(!tensors.empty(), "backend \"fp8\": the list of tensors is empty");
  return tensors.front();
}

bool is_byte_float(at::ScalarType dtype) {
  return c10::isFloat8Type(dtype) || dtype == at::ScalarType::Float4_e2m1fn_x2;
}

at::Tensor as_bytes(const at::Tensor& tensor) {
  return is_byte_float(tensor.scalar_type()) ? tensor.view(at::kByte) : tensor;
}

template <typename Item>
std::vector<Item> as_bytes(std::vector<Item> list) {
  for (Item& item : list) item = as_bytes(item);
  return list;
}

// The side that gathers would catch this, had the views not made the two dtypes equal.
void check_same_format(const at::Tensor& output, const at::Tensor& input) {
  const at::ScalarType to = output.scalar_type();
  const at::ScalarType from = input.scalar_type();
  TORCH_CHECK_TYPE(to == from || !(is_byte_float(to) || is_byte_float(from)),
                   "all_gather: the output is ", to, "; it must be ", from, ", as the input is");
}

// Lists of unequal length are left for the side that gathers to refuse.
void check_same_formats(const Backend::Tensors& outputs, const Backend::Tensors& inputs) {
  for (std::size_t i = 0; i < std::min(outputs.size(), inputs.size()); ++i) {
    check_same_format(outputs[i], inputs[i]);
  }
}

}  // namespace

template <typename Call>
WorkPtr Backend::pass(const at::Tensor& tensor, Call call) {
  if (tensor.is_cpu()) {
    WorkPtr work = call(*cpu_);
    if (coalescing()) coalesced_on_cpu_.push_back(work);
    return work;
  }
  TORCH_CHECK_VALUE(tensor.is_cuda() && cuda_, "backend \"fp8\": a tensor is on ", tensor.device(),
                    "; this group takes ", cuda_ ? "cpu and cuda" : "only cpu, as it has no NCCL");
  return call(*nccl());
}

template <typename Call>
WorkPtr Backend::pass_p2p(const Tensors& tensors, Call call) {
  WorkPtr work = pass(first(tensors), call);
  // Gloo's handle takes one wait, which is endCoalescing()'s. NCCL returns none here either.
  return coalescing() && tensors.front().is_cpu() ? nullptr : work;
}

void Backend::startCoalescing() {
  TORCH_CHECK(!coalescing(), "backend \"fp8\": coalescing has started already");
  // The device is not passed on to backends, so both sides must be ready.
  if (supportsCoalescing()) nccl()->startCoalescing();
  coalescing_thread_ = std::this_thread::get_id();
}

WorkPtr Backend::endCoalescing() {
  TORCH_CHECK(coalescing(), "backend \"fp8\": coalescing has not started on this thread");
  coalescing_thread_ = std::thread::id();
  std::vector<WorkPtr> works = std::exchange(coalesced_on_cpu_, {});
  if (supportsCoalescing()) works.push_back(nccl()->endCoalescing());
  return join_works(std::move(works));
}

WorkPtr Backend::gathered(WorkPtr work, const TensorLists& outputs, const Tensors& inputs) {
  std::uint64_t bytes = 0;
  for (const at::Tensor& input : inputs) {
    if (is_byte_float(input.scalar_type())) bytes += input.numel();
  }
  if (bytes == 0) return work;
  if (getSize() > 1) {
    ++gathers_;
    gathered_bytes_ += bytes;
  }
  Tensors all;
  for (const Tensors& list : outputs) all.insert(all.end(), list.begin(), list.end());
  return retype(std::move(work), std::move(all));
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& options) {
  for (const Tensors& list : outputs) {
    for (const at::Tensor& output : list) check_same_format(output, first(inputs));
  }
  auto to = as_bytes(outputs);
  auto from = as_bytes(inputs);
  WorkPtr work = pass(first(from), [&](auto& side) { return side.allgather(to, from, options); });
  return gathered(std::move(work), outputs, inputs);
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                 const c10d::AllgatherOptions& options) {
  check_same_format(output, input);
  auto to = as_bytes(output);
  auto from = as_bytes(input);
  WorkPtr work = pass(from, [&](auto& side) { return side._allgather_base(to, from, options); });
  return gathered(std::move(work), {{output}}, {input});
}

WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& options) {
  for (const Tensors& list : outputs) check_same_formats(list, inputs);
  auto to = as_bytes(outputs);
  auto from = as_bytes(inputs);
  WorkPtr work =
      pass(first(from), [&](auto& side) { return side.allgather_coalesced(to, from, options); });
  return gathered(std::move(work), outputs, inputs);
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  check_same_formats(outputs, inputs);
  auto to = as_bytes(outputs);
  auto from = as_bytes(inputs);
  WorkPtr work = pass(first(from), [&](auto& side) {
    return side.allgather_into_tensor_coalesced(to, from, options);
  });
  return gathered(std::move(work), {outputs}, inputs);
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return pass(first(tensors), [&](auto& side) { return side.broadcast(tensors, options); });
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return pass(first(tensors), [&](auto& side) { return side.allreduce(tensors, options); });
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return pass(first(tensors), [&](auto& side) { return side.allreduce_sparse(tensors, options); });
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& options) {
  return pass(first(tensors),
              [&](auto& side) { return side.allreduce_coalesced(tensors, options); });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return pass(first(tensors), [&](auto& side) { return side.reduce(tensors, options); });
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  return pass(first(inputs), [&](auto& side) { return side.gather(outputs, inputs, options); });
}

#ifdef FP8COMM_C10D_HAS_gather_into_tensor
WorkPtr Backend::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                    const c10d::GatherOptions& options) {
  return pass(input, [&](auto& side) { return side.gather_into_tensor(output, input, options); });
}
#endif

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ScatterOptions& options) {
  return pass(first(outputs), [&](auto& side) { return side.scatter(outputs, inputs, options); });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& options) {
  return pass(first(outputs),
              [&](auto& side) { return side.reduce_scatter(outputs, inputs, options); });
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  return pass(input, [&](auto& side) { return side._reduce_scatter_base(output, input, options); });
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  return pass(first(inputs), [&](auto& side) {
    return side.reduce_scatter_tensor_coalesced(outputs, inputs, options);
  });
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  return pass(first(inputs), [&](auto& side) { return side.alltoall(outputs, inputs, options); });
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                               std::vector<int64_t>& output_sizes,
                               std::vector<int64_t>& input_sizes,
                               const c10d::AllToAllOptions& options) {
  return pass(input, [&](auto& side) {
    return side.alltoall_base(output, input, output_sizes, input_sizes, options);
  });
}

WorkPtr Backend::send(Tensors& tensors, int destination, int tag) {
  return pass_p2p(tensors, [&](auto& side) { return side.send(tensors, destination, tag); });
}

WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  return pass_p2p(tensors, [&](auto& side) { return side.recv(tensors, source, tag); });
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return pass_p2p(tensors, [&](auto& side) { return side.recvAnysource(tensors, tag); });
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  // The dispatcher drops options.device on its way here, so its choice is made again.
  const bool on_gpu = cuda_ && (!options.device_ids.empty() || bound_gpu());
  return (on_gpu ? nccl() : cpu_)->barrier(options);
}

void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) {
  cpu_->monitoredBarrier(options, wait_all_ranks);
}

}  // namespace fp8comm::plugin
