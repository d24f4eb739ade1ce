#include "plugin/csrc/fsdp/tile_matmuls.hpp"

#include <ATen/BlasBackend.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_scaled_mm_v2.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "fp8comm/cast.hpp"
#include "plugin/csrc/fsdp/matmul_operands.hpp"
#include "plugin/csrc/ops/operand.hpp"
#include "plugin/csrc/ops/views.hpp"
#include "src/bridge/operands.hpp"

namespace fp8comm::plugin {
namespace {

at::Tensor decoded_on_host(const CodesAndScales& operand, Scaling scaling) {
  const auto& [codes, scales] = operand;
  const at::Tensor unpadded = scales.narrow(1, 0, codes.size(1) / bridge::kBlock);
  const auto dense = std::get<Scaled>(contiguous(Scaled{codes, unpadded, Recipe{scaling}}));
  at::Tensor wide = at::empty(codes.sizes(), scales.options());
  dequantize({view_of(dense), view_of(wide)}, Stream::host());
  return wide;
}

/// left @ right.T + bias. `left` has block scales, and `right` those of `scaling`.
at::Tensor scaled_product(const CodesAndScales& left, const CodesAndScales& right, Scaling scaling,
                          at::ScalarType dtype, const std::optional<at::Tensor>& bias = {}) {
  const auto& [a, a_scales] = left;
  const auto& [b, b_scales] = right;
  if (a.numel() == 0) return at::zeros({a.size(0), b.size(0)}, a.options().dtype(dtype));
  if (a.is_cpu()) {
    const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
    const at::Tensor product =
        decoded_on_host(left, Scaling::block).mm(decoded_on_host(right, scaling).t());
    return (bias ? product.add(*bias) : product).to(dtype);
  }
  // cuBLAS adds a bias only to a result of 16 bits.
  if (bias && dtype == at::kFloat) return scaled_product(left, right, scaling, dtype).add_(*bias);
  constexpr auto kByBlock = static_cast<std::int64_t>(at::blas::ScalingType::BlockWise1x128);
  constexpr auto kByTile = static_cast<std::int64_t>(at::blas::ScalingType::BlockWise128x128);
  const bool has_tiles = scaling == Scaling::tile;
  const at::Tensor scales = has_tiles ? b_scales.t() : b_scales;
  // This is all that F.scaled_mm calls.
  return at::_scaled_mm_v2(a, b.t(), at::TensorList(a_scales), {kByBlock}, {},
                           at::TensorList(scales), {has_tiles ? kByTile : kByBlock}, {}, bias,
                           dtype);
}

CodesAndScales operand_in(at::TensorList parts) {
  TORCH_CHECK_VALUE(parts.size() == 2, "tile_linear: an operand has ", parts.size(),
                    " tensors; it takes codes and scales");
  return {parts[0], parts[1]};
}

}  // namespace

at::Tensor multiply_forward(at::TensorList x, at::TensorList weight,
                            const std::optional<at::Tensor>& bias, c10::SymIntArrayRef shape,
                            at::ScalarType dtype) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  CodesAndScales tiles = operand_in(weight);
  const std::int64_t count = tiles.second.size(1);
  if (const std::int64_t padding = bridge::padded_scale_count(count) - count)
    tiles.second = at::constant_pad_nd(tiles.second, {0, padding});
  std::optional<at::Tensor> addend;
  if (bias && bias->defined()) addend = bias->to(dtype).contiguous();
  // Unlike a view, which autograd would not let the caller write to, this drops the padding.
  return scaled_product(operand_in(x), tiles, Scaling::tile, dtype, addend).resize__symint(shape);
}

std::vector<at::Tensor> multiply_backward(const at::Tensor& gradient, at::TensorList weight,
                                          at::TensorList x, at::ScalarType x_dtype,
                                          at::ScalarType weight_dtype) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  auto [upright, transposed] = cast_operands(gradient, !weight.empty(), !x.empty());
  std::vector<at::Tensor> results;
  if (upright) {
    const auto [codes, scales] = operand_in(weight);
    at::DimVector shape(gradient.sizes());
    shape.back() = codes.size(1);
    // The transpose lives only for this matmul. If the unshard wrote it, a unit's would all be held
    // at backward's peak, beside the upright codes that checkpointing and users' kernels read.
    results.push_back(
        scaled_product(*upright, transpose_operand(codes, scales), Scaling::tile, x_dtype)
            .resize_(shape));
    upright.reset();
  }
  if (transposed) {
    CodesAndScales input = operand_in(x);
    // A hook that offloads saved tensors may bring them back in rows.
    if (input.second.stride(0) != 1) input.second = input.second.t().contiguous().t();
    results.push_back(scaled_product(*transposed, input, Scaling::block, weight_dtype));
  }
  return results;
}

}  // namespace fp8comm::plugin
