#include "plugin/csrc/fsdp/matmul_operands.hpp"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "plugin/csrc/ops/operand.hpp"
#include "plugin/csrc/ops/streams.hpp"
#include "plugin/csrc/ops/views.hpp"
#include "src/bridge/operands.hpp"

namespace fp8comm::plugin {
namespace {

at::Tensor dense_and_aligned(const at::Tensor& tensor) {
  auto dense = std::get<at::Tensor>(contiguous(tensor));
  const auto address = reinterpret_cast<std::uintptr_t>(address_of(dense));
  return address % bridge::kOperandAlignment == 0 ? dense : dense.clone();
}

/// A cast of `x` that has no pointers yet.
bridge::TwoWayCast describe_cast(const at::Tensor& x) {
  const at::ScalarType dtype = x.scalar_type();
  TORCH_CHECK_TYPE(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf,
                   "cast_two_ways: x is ", dtype, "; it takes float32, bfloat16 or float16");
  TORCH_CHECK_VALUE(x.dim() > 0 && x.size(-1) > 0, "cast_two_ways: x has shape ", x.sizes(),
                    "; it takes rows that have elements");
  return {nullptr, bridge::element_of(dtype_of(dtype)), x.numel() / x.size(-1), x.size(-1)};
}

BothOperands allocate_operands(const bridge::TwoWayCast& cast, at::Device device, bool upright,
                               bool transposed) {
  const auto allocate = [options = at::device(device)](std::int64_t rows, std::int64_t columns) {
    return CodesAndScales{
        at::empty({rows, columns}, options.dtype(at::kFloat8_e4m3fn)),
        at::empty_strided({rows, columns / bridge::kBlock}, {1, rows}, options.dtype(at::kFloat))};
  };
  BothOperands operands;
  if (upright) operands.first = allocate(cast.padded_rows(), cast.columns);
  if (transposed) operands.second = allocate(cast.columns, cast.padded_rows());
  return operands;
}

void launch_cast(bridge::TwoWayCast cast, const at::Tensor& x, const BothOperands& operands) {
  const auto view = [](const std::optional<CodesAndScales>& operand) -> bridge::BlockOperand {
    if (!operand) return {};
    return {static_cast<std::uint8_t*>(address_of(operand->first)),
            operand->second.data_ptr<float>()};
  };
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const at::Tensor dense = dense_and_aligned(x);
  cast.wide = static_cast<const std::byte*>(address_of(dense));
  cast.upright = view(operands.first);
  cast.transposed = view(operands.second);
  bridge::cast_two_ways(cast, current_stream(x.device()));
}

}  // namespace

BothOperands cast_operands(const at::Tensor& x, bool upright, bool transposed) {
  const bridge::TwoWayCast cast = describe_cast(x);
  BothOperands operands = allocate_operands(cast, x.device(), upright, transposed);
  launch_cast(cast, x, operands);
  return operands;
}

std::vector<at::Tensor> parts_of(const BothOperands& operands) {
  std::vector<at::Tensor> parts;
  for (const auto* operand : {&operands.first, &operands.second}) {
    if (*operand) parts.insert(parts.end(), {(*operand)->first, (*operand)->second});
  }
  return parts;
}

CodesAndScales transpose_operand(const at::Tensor& codes, const at::Tensor& scales) {
  TORCH_CHECK_VALUE(codes.dim() == 2 && codes.scalar_type() == at::kFloat8_e4m3fn &&
                        scale_fits(scales, codes.sizes().vec(), {Scaling::tile}) &&
                        scales.device() == codes.device(),
                    "transpose_tiles: it takes a matrix of e4m3 and its tiles' scales, but has ",
                    codes.toString(), codes.sizes(), " and ", scales.toString(), scales.sizes());
  const at::Tensor dense = dense_and_aligned(codes);
  const at::Tensor dense_scales = scales.contiguous();
  CodesAndScales output{
      at::empty({codes.size(1), codes.size(0)}, codes.options()),
      at::empty({scales.size(1), bridge::padded_scale_count(scales.size(0))}, scales.options())};
  bridge::transpose_tiles(
      {static_cast<const std::uint8_t*>(address_of(dense)),
       static_cast<const float*>(address_of(dense_scales)), codes.size(0), codes.size(1),
       static_cast<std::uint8_t*>(address_of(output.first)), output.second.data_ptr<float>()},
      current_stream(codes.device()));
  return output;
}

SharedCast::SharedCast(const at::Tensor& x, bool both_ways) {
  bridge::TwoWayCast cast = describe_cast(x);
  operands_ = allocate_operands(cast, x.device(), true, both_ways);
  fingerprints_ = at::empty({cast.padded_rows() / bridge::kBlock, cast.columns / bridge::kBlock},
                            x.options().dtype(at::kLong));
  cast.fingerprints = static_cast<std::uint64_t*>(address_of(fingerprints_));
  launch_cast(cast, x, operands_);
}

void SharedCast::refresh(const at::Tensor& x) const {
  bridge::TwoWayCast cast = describe_cast(x);
  const at::Tensor& codes = operands_.first->first;
  TORCH_CHECK_VALUE(codes.size(0) == cast.padded_rows() && codes.size(1) == cast.columns &&
                        codes.device() == x.device(),
                    "refresh: x is ", x.toString(), x.sizes(), ", but its codes are ",
                    codes.toString(), codes.sizes());
  cast.fingerprints = static_cast<std::uint64_t*>(address_of(fingerprints_));
  cast.is_refresh = true;
  launch_cast(cast, x, operands_);
}

}  // namespace fp8comm::plugin
