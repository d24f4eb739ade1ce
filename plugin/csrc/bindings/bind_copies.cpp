#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/python_variable.h>

#include <vector>

#include "fp8comm/concat.hpp"
#include "fp8comm/fill.hpp"
#include "plugin/csrc/bindings/bind.hpp"
#include "plugin/csrc/ops/streams.hpp"
#include "plugin/csrc/ops/views.hpp"

// A list may hold thousands of small tensors, so nothing here allocates for a plain one, counts a
// reference to it, or returns to Python for it. The tuple keeps them alive.

namespace fp8comm::plugin {
namespace {

/// A copy needs only the width, and so serves dtypes that the core has no name for.
DType dtype_as_wide_as(const at::Tensor& tensor) {
  for (const DType dtype : {DType::u8, DType::f16, DType::i32, DType::i64}) {
    if (size_of(dtype) == tensor.itemsize()) return dtype;
  }
  throw py::type_error(c10::str("cat: the dtype is ", tensor.scalar_type(),
                                "; it takes elements of up to 8 bytes, as view_as_real() gives"));
}

/// Sets all but the dtype, in place: returning a view would cost as much as the checks.
void point_at(StridedTensor& view, const at::Tensor& tensor, std::size_t item) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const at::IntArrayRef sizes = impl.sizes();
  view.shape = {sizes.data(), sizes.size()};
  std::int64_t reach = impl.numel();
  if (reach == 0) return;
  if (!impl.is_contiguous()) {
    const std::int64_t* strides = impl.strides().data();
    view.strides = {strides, sizes.size()};
    reach = 1;
    for (std::size_t i = 0; i < sizes.size(); ++i) reach += (sizes[i] - 1) * strides[i];
  }
  TORCH_CHECK_VALUE(!impl.is_neg() && !impl.is_conj(), "cat: item ", item,
                    " is negated or conjugated lazily; call resolve_neg() or resolve_conj()");
  // FSDP frees a parameter's storage and leaves its shape.
  const std::size_t end = (impl.storage_offset() + reach) * impl.itemsize();
  const std::size_t held = impl.unsafe_storage().nbytes();
  TORCH_CHECK_VALUE(end <= held, "cat: item ", item, " needs ", end, " bytes, but its storage has ",
                    held);
  view.data = impl.data();
}

/// `check(i)` raises if item i is no plain tensor that fp8comm can read. It is asked about the
/// first, and about those of another kind.
at::Tensor cat_plain(const py::tuple& items, int dim, const py::function& check) {
  check(0);
  const at::Tensor& first = THPVariable_Unpack(items[0].ptr());
  const at::Device device = first.device();
  const DType dtype = dtype_as_wide_as(first);
  const bool records_grad = c10::GradMode::is_enabled();
  c10::DispatchKeySet checked_keys = first.key_set();

  const std::size_t count = items.size();
  std::vector<StridedTensor> inputs(count);
  for (std::size_t i = 0; i < count; ++i) {
    PyObject* const item = PyTuple_GET_ITEM(items.ptr(), i);
    if (!THPVariable_CheckExact(item)) check(i);
    const at::Tensor& tensor = THPVariable_Unpack(item);
    if (tensor.key_set() != checked_keys || (records_grad && tensor.requires_grad()) ||
        tensor._fw_grad(0).defined()) {
      check(i);
      checked_keys = tensor.key_set();
    }
    TORCH_CHECK_TYPE(tensor.dtype() == first.dtype(), "cat: item ", i, " is ", tensor.scalar_type(),
                     " and item 0 is ", first.scalar_type(), "; it takes one dtype");
    TORCH_CHECK_VALUE(tensor.device() == device, "cat: item ", i, " is on ", tensor.device(),
                      " and item 0 on ", device);
    inputs[i].dtype = dtype;
    point_at(inputs[i], tensor, i);
  }

  Shape shape = concat_shape(inputs, dim);
  // PyTorch's deterministic mode throws as it fills packed FP4.
  const bool packed = first.scalar_type() == at::kFloat4_e2m1fn_x2;
  const at::Tensor output =
      packed ? first.new_empty(shape, at::kByte).view(first.scalar_type()) : first.new_empty(shape);
  const py::gil_scoped_release release;
  concat(inputs, dim, {output.data_ptr(), dtype, std::move(shape)}, current_stream(device));
  return output;
}

/// Returns the codes and the scales.
std::pair<at::Tensor, at::Tensor> cat_scaled(const std::vector<Scaled>& items, int dim) {
  const auto& [first_data, first_scale, first_recipe] = items.at(0);
  const at::Device device = first_data.device();
  std::vector<StridedScaledTensor> inputs;
  inputs.reserve(items.size());
  for (const auto& [data, scale, recipe] : items) {
    const std::size_t i = inputs.size();
    TORCH_CHECK_VALUE(data.device() == device && scale.device() == device, "cat: item ", i,
                      " is on ", data.device(), " and item 0 on ", device);
    TORCH_CHECK_VALUE(scale_fits(scale, data.sizes().vec(), recipe), "cat: item ", i, ": scale (",
                      scale.toString(), scale.sizes(), ") no longer fits data (", data.toString(),
                      data.sizes(), ")");
    StridedTensor codes;
    StridedTensor scales;
    point_at(codes, data, i);
    point_at(scales, scale, i);
    inputs.push_back({codes.data, scales.data, codes.shape, recipe, codes.strides, scales.strides});
  }

  const Shape shape = concat_shape(inputs, dim);
  const at::Tensor data = first_data.new_empty(shape);
  const at::Tensor scale = first_scale.new_empty(scale_shape(shape, first_recipe.scaling));
  concat(inputs, dim, view_of(Scaled{data, scale, first_recipe}), current_stream(device));
  return {data, scale};
}

}  // namespace

void bind_copies(py::module_& module) {
  module.def("cat", &cat_plain);
  module.def("cat_scaled", &cat_scaled, WithoutGil());
  module.def(
      "fill_empty",
      [](const at::Tensor& tensor) {
        fill_empty(view_of(tensor), current_stream(tensor.device()));
      },
      WithoutGil());
}

}  // namespace fp8comm::plugin
