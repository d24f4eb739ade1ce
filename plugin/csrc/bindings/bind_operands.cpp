#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <optional>
#include <utility>

#include "plugin/csrc/bindings/bind.hpp"
#include "plugin/csrc/ops/operand.hpp"
#include "plugin/csrc/ops/streams.hpp"
#include "plugin/csrc/ops/views.hpp"
#include "src/bridge/operands.hpp"

// A linear layer makes these calls several times a step, so they allocate their outputs here, which
// takes less time than in Python.

namespace fp8comm::plugin {
namespace {

using CodesAndScales = std::pair<at::Tensor, at::Tensor>;

at::Tensor dense_and_aligned(const at::Tensor& tensor) {
  auto dense = std::get<at::Tensor>(contiguous(tensor));
  const auto address = reinterpret_cast<std::uintptr_t>(address_of(dense));
  return address % bridge::kOperandAlignment == 0 ? dense : dense.clone();
}

/// Allocates an operand on the device of `like`, and points `view` at it.
CodesAndScales new_block_operand(const at::Tensor& like, std::int64_t rows, std::int64_t columns,
                                 bridge::BlockOperand& view) {
  const auto options = at::device(like.device());
  CodesAndScales operand{
      at::empty({rows, columns}, options.dtype(at::kFloat8_e4m3fn)),
      at::empty_strided({rows, columns / bridge::kBlock}, {1, rows}, options.dtype(at::kFloat))};
  view = {static_cast<std::uint8_t*>(operand.first.data_ptr()), operand.second.data_ptr<float>()};
  return operand;
}

/// All but the last dimension of `x` count its rows.
auto cast_operands(const at::Tensor& x, bool upright, bool transposed) {
  const at::ScalarType dtype = x.scalar_type();
  TORCH_CHECK_TYPE(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf,
                   "cast_two_ways: x is ", dtype, "; it takes float32, bfloat16 or float16");
  TORCH_CHECK_VALUE(x.dim() > 0 && x.size(-1) > 0, "cast_two_ways: x has shape ", x.sizes(),
                    "; it takes rows that have elements");
  const at::Tensor dense = dense_and_aligned(x);
  bridge::TwoWayCast cast{static_cast<const std::byte*>(address_of(dense)),
                          bridge::element_of(dtype_of(dtype)), x.numel() / x.size(-1), x.size(-1)};
  std::pair<std::optional<CodesAndScales>, std::optional<CodesAndScales>> operands;
  if (upright)
    operands.first = new_block_operand(x, cast.padded_rows(), cast.columns, cast.upright);
  if (transposed)
    operands.second = new_block_operand(x, cast.columns, cast.padded_rows(), cast.transposed);
  bridge::cast_two_ways(cast, current_stream(x.device()));
  return operands;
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

}  // namespace

void bind_operands(py::module_& module) {
  module.def("cast_two_ways", &cast_operands, WithoutGil());
  module.def("transpose_tiles", &transpose_operand, WithoutGil());
  module.def("padded_scale_count", &bridge::padded_scale_count);
  module.def("current_stream_handle", [](const at::Tensor& tensor) {
    return reinterpret_cast<std::uintptr_t>(current_stream(tensor.device()).handle);
  });
}

}  // namespace fp8comm::plugin
