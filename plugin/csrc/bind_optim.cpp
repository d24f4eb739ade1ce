#include "fp8comm/optim.hpp"
#include "plugin/csrc/bind.hpp"
#include "plugin/csrc/streams.hpp"
#include "plugin/csrc/views.hpp"

namespace fp8comm::plugin {
namespace {

using TensorList = std::vector<at::Tensor>;

void step_adamw(const TensorList& parameters, const TensorList& gradients,
                const TensorList& moments, const std::vector<std::optional<at::Tensor>>& scales,
                const TensorList& squares, const TensorList& max_squares,
                const std::vector<std::int64_t>& steps, double lr, double beta1, double beta2,
                double eps, double weight_decay, bool maximize) {
  const std::size_t count = parameters.size();
  for (const std::size_t size : {gradients.size(), moments.size(), scales.size(), squares.size(),
                                 max_squares.empty() ? count : max_squares.size(), steps.size()}) {
    TORCH_CHECK_VALUE(size == count, "AdamW: a list has ", size, " entries for ", count,
                      " parameters");
  }
  if (count == 0) return;
  const at::Device device = parameters.front().device();
  TORCH_CHECK_VALUE(device.is_cpu() || device.is_cuda(), "AdamW: a parameter is on ", device,
                    "; it takes cpu or cuda");
  const auto check_dense = [&](const at::Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.device() == device && tensor.is_contiguous(),
                      "AdamW: a tensor of shape ", tensor.sizes(), " on ", tensor.device(),
                      " is not contiguous on ", device);
  };
  const auto dense_view = [&](const at::Tensor& tensor) {
    check_dense(tensor);
    return view_of(tensor);
  };
  const auto floats = [&](const at::Tensor& tensor, std::int64_t length) {
    TORCH_CHECK_VALUE(tensor.scalar_type() == at::kFloat && tensor.numel() == length,
                      "AdamW: the state has ", tensor.numel(), " of ", tensor.scalar_type(),
                      " where it takes ", length, " of Float");
    check_dense(tensor);
    return static_cast<float*>(address_of(tensor));
  };
  std::vector<optim::AdamWItem> items(count);
  for (std::size_t i = 0; i < count; ++i) {
    optim::AdamWItem& item = items[i];
    const std::int64_t length = parameters[i].numel();
    item.parameter = dense_view(parameters[i]);
    item.gradient = dense_view(gradients[i]);
    item.first_moment = dense_view(moments[i]);
    if (const std::optional<at::Tensor>& scale = scales[i]) {
      Recipe recipe = optim::kMomentRecipe;
      recipe.dtype = dtype_of(moments[i].scalar_type());
      check_dense(*scale);
      item.first_moment = view_of(Scaled{moments[i], *scale, recipe});
    }
    item.second_moment = floats(squares[i], length);
    if (!max_squares.empty()) item.max_second_moment = floats(max_squares[i], length);
    item.step = steps[i];
  }
  optim::adamw_step(items, {lr, beta1, beta2, eps, weight_decay, maximize}, current_stream(device));
}

}  // namespace

void bind_optim(py::module_& module) {
  module.def("adamw_step", &step_adamw, py::arg("parameters"), py::arg("gradients"),
             py::arg("moments"), py::arg("scales"), py::arg("squares"), py::arg("max_squares"),
             py::arg("steps"), py::kw_only(), py::arg("lr"), py::arg("beta1"), py::arg("beta2"),
             py::arg("eps"), py::arg("weight_decay"), py::arg("maximize"), WithoutGil());
}

}  // namespace fp8comm::plugin
