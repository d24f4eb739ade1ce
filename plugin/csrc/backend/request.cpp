#include "plugin/csrc/backend/request.hpp"

#include <ATen/MemoryOverlap.h>

#include <array>

#include "fp8comm/error.hpp"
#include "plugin/csrc/ops/views.hpp"
#include "src/bridge/communicator.hpp"

namespace fp8comm::plugin {
namespace {

void check_reduction(const Request& request, const Item& item) {
  const std::string_view operation = name_of(request.collective);
  const at::ScalarType dtype = item.inputs[0].scalar_type();
  if (request.op.op_ == c10d::ReduceOp::PREMUL_SUM) {
    TORCH_CHECK_VALUE(item.recipe, operation, ": PREMUL_SUM of ", dtype,
                      " would round twice; scale the result of a SUM instead");
    TORCH_CHECK_VALUE(request.op.supplement_, operation, ": PREMUL_SUM has no factor");
  }
  if (item.recipe) return;
  try {
    bridge::require_reducible(dtype_of(dtype), request.core_op());
  } catch (const InvalidArgument& error) {
    TORCH_CHECK_VALUE(false, operation, ": ", error.what());
  }
}

void check_counts(const Request& request, const Item& item, int rank, int size) {
  const std::string_view operation = name_of(request.collective);
  const bool gathers = request.collective == Collective::all_gather;
  const Tensors& whole = gathers ? item.outputs : item.inputs;
  const std::int64_t own = (gathers ? item.inputs : item.outputs)[0].numel();
  const char* whole_name = gathers ? "output" : "input";
  if (!request.listed) {
    TORCH_CHECK_VALUE(whole[0].numel() == own * size, operation, ": the ", whole_name, " has ",
                      whole[0].numel(), " elements; it takes ", own, " for each of ", size,
                      " ranks");
    return;
  }
  TORCH_CHECK_VALUE(std::ssize(whole) == size, operation, ": the ", whole_name, " list has ",
                    whole.size(), " tensors; it takes one for each of ", size, " ranks");
  TORCH_CHECK_VALUE(whole[rank].numel() == own, operation, ": this rank's tensor in the ",
                    whole_name, " list has ", whole[rank].numel(), " elements; it takes ", own);
}

}  // namespace

std::string_view name_of(Collective collective) {
  constexpr std::array<std::string_view, 5> kNames = {"all_reduce", "reduce", "reduce_scatter",
                                                      "all_gather", "all_to_all"};
  return kNames[static_cast<std::size_t>(collective)];
}

bool Request::needs_core(const Item& item) const {
  if (item.recipe) return true;
  if (!reduces()) return false;
  const at::Tensor& input = first(item.inputs);
  const bool bitwise = op.op_ >= c10d::ReduceOp::BAND && op.op_ <= c10d::ReduceOp::BXOR;
  const at::ScalarType dtype = input.scalar_type();
  return is_byte_float(dtype) ||
         (bitwise && input.is_cuda() && (dtype == at::kByte || dtype == at::kChar));
}

bool Request::is_multi_tensor(const Item& item) const {
  if (collective == Collective::all_to_all) return false;
  return (collective == Collective::reduce_scatter ? item.outputs : item.inputs).size() != 1;
}

ReduceOp Request::core_op() const {
  using enum ReduceOp;
  // In the order of c10d's enumerators.
  constexpr std::array kOps = {sum, avg, prod, min, max, bit_and, bit_or, bit_xor, sum};
  return kOps.at(op.op_);
}

void Request::check(int rank, int size) const {
  const std::string_view operation = name_of(collective);
  TORCH_CHECK_VALUE(root >= 0 && root < size, operation, ": the root is ", root,
                    "; the group's ranks are 0 to ", size - 1);
  for (const Item& item : items) {
    TORCH_CHECK_VALUE(!is_multi_tensor(item), operation, ": it takes one tensor from each rank");
    const at::Tensor& input = first(item.inputs);
    for (const at::Tensor& tensor : flatten({item.inputs, item.outputs})) {
      TORCH_CHECK_TYPE(tensor.dtype() == input.dtype(), operation, ": a tensor is ",
                       tensor.scalar_type(), "; it must be ", input.scalar_type(),
                       ", as the input is");
      TORCH_CHECK_VALUE(tensor.device() == sample().device(), operation, ": a tensor is on ",
                        tensor.device(), " and another on ", sample().device());
      TORCH_CHECK_TYPE(tensor.layout() == at::kStrided, operation, ": a tensor is ",
                       tensor.layout(), "; beside FP8 it takes dense ones");
      require_storage(tensor);
    }
    for (const at::Tensor& output : item.outputs) {
      TORCH_CHECK_VALUE(at::has_internal_overlap(output) != at::MemOverlap::Yes, operation,
                        ": an output is expanded, so its elements share memory; clone() it");
    }
    if (reduces() && needs_core(item)) check_reduction(*this, item);
    if (collective == Collective::all_gather || collective == Collective::reduce_scatter) {
      check_counts(*this, item, rank, size);
    }
  }
}

std::vector<Item> pair_up(const Tensors& outputs, const Tensors& inputs) {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size() && !inputs.empty(),
                    "backend \"fp8\": a coalesced call has ", inputs.size(), " inputs and ",
                    outputs.size(), " outputs; it takes as many of each, and at least one");
  std::vector<Item> items;
  items.reserve(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) items.push_back({{inputs[i]}, {outputs[i]}});
  return items;
}

}  // namespace fp8comm::plugin
