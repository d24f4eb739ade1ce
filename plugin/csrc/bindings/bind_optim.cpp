#include <ATen/ops/scalar_tensor.h>

#include <cmath>

#include "fp8comm/optim.hpp"
#include "plugin/csrc/bindings/bind.hpp"
#include "plugin/csrc/ops/streams.hpp"
#include "plugin/csrc/ops/views.hpp"

namespace fp8comm::plugin {
namespace {

using TensorList = std::vector<at::Tensor>;

/// Checks that tensors are contiguous on one device, and gives the core's views of them.
class Views {
 public:
  explicit Views(at::Device device) : device_(device) {
    TORCH_CHECK_VALUE(device.is_cpu() || device.is_cuda(), "AdamW: a parameter is on ", device,
                      "; it takes cpu or cuda");
  }

  [[nodiscard]] Tensor dense(const at::Tensor& tensor) const {
    check_dense(tensor);
    return view_of(tensor);
  }

  [[nodiscard]] float* floats(const at::Tensor& tensor, std::int64_t length) const {
    return static_cast<float*>(state(tensor, at::kFloat, length));
  }

  [[nodiscard]] optim::Fp8Moment fp8(const at::Tensor& codes, const at::Tensor& scales,
                                     std::int64_t length) const {
    constexpr std::int64_t kBlock = 128;
    return {state(codes, at::kByte, length), floats(scales, (length + kBlock - 1) / kBlock)};
  }

  [[nodiscard]] Stream stream() const { return current_stream(device_); }

 private:
  void check_dense(const at::Tensor& tensor) const {
    TORCH_CHECK_VALUE(tensor.device() == device_ && tensor.is_contiguous(),
                      "AdamW: a tensor of shape ", tensor.sizes(), " on ", tensor.device(),
                      " is not contiguous on ", device_);
  }

  [[nodiscard]] void* state(const at::Tensor& tensor, at::ScalarType dtype,
                            std::int64_t length) const {
    TORCH_CHECK_VALUE(tensor.scalar_type() == dtype && tensor.numel() == length,
                      "AdamW: the state has ", tensor.numel(), " of ", tensor.scalar_type(),
                      " where it takes ", length, " of ", dtype);
    check_dense(tensor);
    return address_of(tensor);
  }

  at::Device device_;
};

bool is_host_float(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.scalar_type() == at::kFloat;
}

std::int64_t read_step(const at::Tensor& step) {
  TORCH_CHECK_VALUE(step.numel() == 1, "AdamW: a 'step' has shape ", step.sizes(),
                    "; it takes one number");
  const double count =
      is_host_float(step) ? *static_cast<const float*>(address_of(step)) : step.item<double>();
  TORCH_CHECK_VALUE(count >= 0 && count < 0x1p53 && count == std::floor(count),
                    "AdamW: a 'step' is ", count, "; it takes a whole number of at least 0");
  return static_cast<std::int64_t>(count);
}

/// The tensor moves to the host, where reading it costs no wait. It turns f64 where f32 would stop
/// counting, since the draws of the rounding would then repeat.
void write_step(const at::Tensor& step, std::int64_t count) {
  const bool fits = count <= 1 << 24;
  if (fits && is_host_float(step)) {
    *static_cast<float*>(address_of(step)) = static_cast<float>(count);
  } else {
    step.set_data(at::scalar_tensor(count, at::dtype(fits ? at::kFloat : at::kDouble)));
  }
}

void step_adamw(const TensorList& parameters, const TensorList& gradients,
                const TensorList& moments, const std::vector<std::optional<at::Tensor>>& scales,
                const TensorList& squares, const TensorList& max_squares, const TensorList& steps,
                double lr, double beta1, double beta2, double eps, double weight_decay,
                bool maximize) {
  const std::size_t count = parameters.size();
  for (const std::size_t size : {gradients.size(), moments.size(), scales.size(), squares.size(),
                                 max_squares.empty() ? count : max_squares.size(), steps.size()}) {
    TORCH_CHECK_VALUE(size == count, "AdamW: a list has ", size, " entries for ", count,
                      " parameters");
  }
  if (count == 0) return;
  const Views views(parameters.front().device());
  std::vector<optim::AdamWItem> items(count);
  // Blocks follow the order of the indices, so that no bit depends on the memory format.
  std::vector<std::pair<const at::Tensor*, at::Tensor>> parameter_copies;
  TensorList gradient_copies;
  const auto copy_of = [](const at::Tensor& tensor) {
    require_storage(tensor);
    return tensor.contiguous();
  };
  for (std::size_t i = 0; i < count; ++i) {
    optim::AdamWItem& item = items[i];
    const std::int64_t length = parameters[i].numel();
    const at::Tensor& parameter = parameters[i];
    const at::Tensor& gradient = gradients[i];
    item.parameter =
        views.dense(parameter.is_contiguous()
                        ? parameter
                        : parameter_copies.emplace_back(&parameter, copy_of(parameter)).second);
    item.gradient = views.dense(
        gradient.is_contiguous() ? gradient : gradient_copies.emplace_back(copy_of(gradient)));
    if (const std::optional<at::Tensor>& scale = scales[i]) {
      item.first_moment = views.fp8(moments[i], *scale, length);
    } else {
      item.first_moment = views.dense(moments[i]);
    }
    item.second_moment = views.floats(squares[i], length);
    if (!max_squares.empty()) item.max_second_moment = views.floats(max_squares[i], length);
    item.step = read_step(steps[i]) + 1;
  }
  optim::adamw_step(items, {lr, beta1, beta2, eps, weight_decay, maximize}, views.stream());
  for (const auto& [parameter, updated] : parameter_copies) parameter->copy_(updated);
  for (std::size_t i = 0; i < count; ++i) write_step(steps[i], items[i].step);
}

void decode(const at::Tensor& codes, const at::Tensor& scales, const at::Tensor& square,
            const at::Tensor& values) {
  const Views views(values.device());
  const std::int64_t length = values.numel();
  optim::decode_moment(views.fp8(codes, scales, length), views.floats(square, length),
                       views.dense(values), views.stream());
}

void encode(const at::Tensor& values, const at::Tensor& square, const at::Tensor& codes,
            const at::Tensor& scales) {
  const Views views(values.device());
  const std::int64_t length = values.numel();
  optim::encode_moment(views.dense(values), views.floats(square, length),
                       views.fp8(codes, scales, length), views.stream());
}

}  // namespace

void bind_optim(py::module_& module) {
  module.def("adamw_step", &step_adamw, py::arg("parameters"), py::arg("gradients"),
             py::arg("moments"), py::arg("scales"), py::arg("squares"), py::arg("max_squares"),
             py::arg("steps"), py::kw_only(), py::arg("lr"), py::arg("beta1"), py::arg("beta2"),
             py::arg("eps"), py::arg("weight_decay"), py::arg("maximize"), WithoutGil());
  module.def("decode_moment", &decode, py::arg("codes"), py::arg("scales"), py::arg("square"),
             py::arg("values"), WithoutGil());
  module.def("encode_moment", &encode, py::arg("values"), py::arg("square"), py::arg("codes"),
             py::arg("scales"), WithoutGil());
}

}  // namespace fp8comm::plugin
