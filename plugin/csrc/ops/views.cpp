#include "plugin/csrc/ops/views.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

#include <utility>

#include "fp8comm/error.hpp"
#include "plugin/csrc/ops/streams.hpp"

namespace fp8comm::plugin {
namespace {

constexpr std::pair<at::ScalarType, DType> kDTypes[] = {
    {at::kFloat, DType::f32},
    {at::kBFloat16, DType::bf16},
    {at::kHalf, DType::f16},
    {at::kByte, DType::u8},
    {at::kChar, DType::i8},
    {at::kFloat8_e4m3fn, DType::e4m3fn},
    {at::kFloat8_e5m2, DType::e5m2},
    {at::kFloat8_e4m3fnuz, DType::e4m3fnuz},
    {at::kFloat8_e5m2fnuz, DType::e5m2fnuz},
    {at::kFloat8_e8m0fnu, DType::e8m0fnu},
    {at::kFloat4_e2m1fn_x2, DType::e2m1fn_x2},
};

}  // namespace

// FSDP frees a parameter's storage and leaves its shape.
void require_storage(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  const std::size_t end =
      tensor.is_contiguous()
          ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
          : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                             tensor.storage_offset());
  TORCH_CHECK_VALUE(end <= tensor.storage().nbytes(), "fp8comm: a tensor of shape ", tensor.sizes(),
                    " needs ", end, " bytes, but its storage has ", tensor.storage().nbytes());
}

void* address_of(const at::Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(tensor.is_contiguous());
  if (tensor.numel() == 0) return nullptr;
  require_storage(tensor);
  TORCH_CHECK_VALUE(!tensor.is_neg(), "fp8comm: a tensor is negated lazily; call resolve_neg()");
  return tensor.data_ptr();
}

DType dtype_of(at::ScalarType dtype) {
  for (const auto& [theirs, ours] : kDTypes) {
    if (theirs == dtype) return ours;
  }
  throw InvalidArgument(c10::str("fp8comm has no dtype for ", dtype));
}

at::ScalarType torch_dtype_of(DType dtype) {
  for (const auto& [theirs, ours] : kDTypes) {
    if (ours == dtype) return theirs;
  }
  throw InvalidArgument(c10::str("the plugin has no PyTorch dtype for ", name(dtype)));
}

bool scale_fits(const at::Tensor& scale, const Shape& shape, const Recipe& recipe) {
  return scale.sizes() == at::IntArrayRef(scale_shape(shape, recipe.scaling)) &&
         scale.itemsize() == size_of(scale_dtype(recipe.scaling));
}

Tensor view_of(const at::Tensor& tensor) {
  return {address_of(tensor), dtype_of(tensor.scalar_type()), tensor.sizes().vec()};
}

ScaledTensor view_of(const Scaled& scaled) {
  const auto& [data, scale, recipe] = scaled;
  Shape shape = data.sizes().vec();
  TORCH_CHECK_VALUE(scale_fits(scale, shape, recipe) && scale.device() == data.device(),
                    "ScaledTensor: scale (", scale.toString(), scale.sizes(),
                    ") no longer fits data (", data.toString(), data.sizes(), ")");
  return {address_of(data), address_of(scale), std::move(shape), recipe};
}

at::Tensor borrow(const void* data, std::size_t count, at::ScalarType dtype, Stream stream) {
  const auto length = static_cast<std::int64_t>(count);
  const at::Device device = device_of(stream);
  return at::for_blob(const_cast<void*>(data), length)
      .options(at::dtype(dtype).device(device))
      .target_device(device)
      .make_tensor();
}

}  // namespace fp8comm::plugin
