#include "plugin/csrc/backend/run_request.hpp"

#include <ATen/core/LegacyTypeDispatch.h>

#include <utility>

#include "plugin/csrc/ops/streams.hpp"
#include "plugin/csrc/ops/views.hpp"
#include "plugin/csrc/transport/joint_work.hpp"

namespace fp8comm::plugin {
namespace {

/// Each rank multiplies by a factor of its own, in the tensor's dtype, as NCCL does.
at::Tensor premultiplied(const at::Tensor& input, const c10d::ReduceOp& op) {
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM) return input;
  const auto& factor = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  return factor.tensor_factor.defined() ? input.mul(factor.tensor_factor.reshape({}))
                                        : input.mul(factor.double_factor);
}

/// Whether they share memory in any way but a call in place, which the core would refuse.
bool collide(const at::Tensor& input, const at::Tensor& output, Collective collective, int rank) {
  const auto from = reinterpret_cast<std::uintptr_t>(address_of(input));
  const auto to = reinterpret_cast<std::uintptr_t>(address_of(output));
  if (from + input.nbytes() <= to || to + output.nbytes() <= from) return false;
  if (collective == Collective::all_gather) return from != to + rank * input.nbytes();
  if (collective == Collective::reduce_scatter) return to != from + rank * output.nbytes();
  return collective == Collective::all_to_all;
}

/// An item's two ends as dense arrays of rows.
class Staged {
 public:
  Staged(const Request& request, const Item& item, int rank)
      : item_(&item),
        input_(premultiplied(joined(item.inputs), request.op)),
        output_(result_buffer_for(item.outputs)),
        dtype_(item.recipe || request.reduces() ? dtype_of(item.inputs[0].scalar_type())
                                                : DType::u8),
        row_bytes_(numel(item.row) * static_cast<std::int64_t>(size_of(dtype_))) {
    if (collide(input_, output_, request.collective, rank)) input_ = input_.clone();
  }

  [[nodiscard]] const Item& item() const { return *item_; }
  [[nodiscard]] Tensor input() const { return rows_of(input_); }
  [[nodiscard]] Tensor output() const { return rows_of(output_); }

  /// Turns counts of elements into counts of rows.
  [[nodiscard]] std::vector<std::int64_t> lengths(std::vector<std::int64_t> counts) const {
    for (std::int64_t& count : counts) count = count * input_.element_size() / row_bytes_;
    return counts;
  }
  [[nodiscard]] std::vector<std::int64_t> lengths(const Tensors& parts) const {
    return parts.size() > 1 ? lengths(element_counts(parts)) : std::vector<std::int64_t>();
  }

  void finish() const { copy_result(output_, item_->outputs); }

 private:
  [[nodiscard]] Tensor rows_of(const at::Tensor& vector) const {
    Shape shape = item_->row;
    shape.insert(shape.begin(), static_cast<std::int64_t>(vector.nbytes()) / row_bytes_);
    return {address_of(vector), dtype_, std::move(shape)};
  }

  const Item* item_;
  at::Tensor input_;
  at::Tensor output_;
  DType dtype_;
  std::int64_t row_bytes_;
};

void reduce_on_side(const Request& request, c10d::Backend& side) {
  Tensors inputs;
  Tensors outputs;
  for (const Item& item : request.items) {
    if (request.needs_core(item)) continue;
    inputs.push_back(item.inputs[0]);
    outputs.push_back(item.outputs[0]);
  }
  if (inputs.empty()) return;
  const auto with_op = [&](auto options) {
    options.reduceOp = request.op;
    options.asyncOp = false;
    return options;
  };
  const WorkPtr work =
      request.collective == Collective::all_reduce
          ? side.allreduce_coalesced(inputs, with_op(c10d::AllreduceCoalescedOptions()))
          : side.reduce_scatter_tensor_coalesced(outputs, inputs,
                                                 with_op(c10d::ReduceScatterOptions()));
  if (work) work->wait();
}

void reduce_in_core(const Request& request, const std::vector<Staged>& all, Communicator& core,
                    Stream stream) {
  std::vector<ReduceItem> items;
  items.reserve(all.size());
  for (const Staged& each : all) {
    items.push_back(
        {each.input(), each.output(), each.item().recipe, each.lengths(each.item().inputs)});
  }
  if (request.collective == Collective::all_reduce) {
    core.all_reduce(items, request.core_op(), stream);
  } else if (request.collective == Collective::reduce_scatter) {
    core.reduce_scatter(items, request.core_op(), stream);
  } else {
    core.reduce(items, request.core_op(), request.root, stream);
  }
}

void gather_in_core(const std::vector<Staged>& all, Communicator& core, Stream stream) {
  std::vector<GatherItem> items;
  items.reserve(all.size());
  for (const Staged& each : all) {
    items.push_back({ConstTensor(each.input()), each.output(), each.item().recipe, 0,
                     each.lengths(each.item().outputs)});
  }
  core.all_gather(items, stream);
}

}  // namespace

void run_request(const Request& request, Communicator& core, c10d::Backend& side) {
  // Autograd has no say in the kernels' writes, so it has none in the copies around them.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Stream stream = current_stream(request.sample().device());
  std::vector<Staged> all;
  for (const Item& item : request.items) {
    if (!request.reduces() || request.needs_core(item))
      all.emplace_back(request, item, core.rank());
  }
  if (request.reduces()) {
    reduce_on_side(request, side);
    reduce_in_core(request, all, core, stream);
  } else if (request.collective == Collective::all_gather) {
    gather_in_core(all, core, stream);
  } else {
    const Staged& only = all.front();
    core.all_to_all(AllToAllItem{ConstTensor(only.input()), only.output(), only.item().recipe,
                                 only.lengths(request.sent), only.lengths(request.received)},
                    stream);
  }
  if (request.collective == Collective::reduce && core.rank() != request.root) return;
  for (const Staged& each : all) each.finish();
}

}  // namespace fp8comm::plugin
