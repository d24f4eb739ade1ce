#include "plugin/csrc/fsdp/tile_linear.hpp"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "plugin/csrc/fsdp/tile_matmuls.hpp"

// This is in C++ because a step of few tokens waits for the host. It reaches its kernels through
// the dispatcher, so that compilers and dispatch modes see them. Their fakes are in matmuls.py.

namespace fp8comm::plugin {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

std::vector<at::Tensor> cast_input(const at::Tensor& x, bool both_ways) {
  return parts_of(cast_operands(x, true, both_ways));
}

template <class Kernel>
auto operator_named(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Kernel>();
}

/// The arguments that have no gradient.
struct LinearConstants {
  std::array<at::Tensor, 2> weight;
  const SharedCast* cast;
  at::ScalarType dtype;
};

/// It saves the input's transposed codes, and not the input.
struct TileLinear : torch::autograd::Function<TileLinear> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x,
                            const std::optional<at::Tensor>& trained,
                            const std::optional<at::Tensor>& bias,
                            const LinearConstants& constants) {
    static const auto cast = operator_named<decltype(cast_input)>("fp8comm::cast_two_ways");
    static const auto multiply = operator_named<decltype(multiply_forward)>("fp8comm::tile_linear");
    const at::AutoDispatchBelowAutograd below_autograd;
    const auto& [weight, shared, dtype] = constants;
    const variable_list parts = shared ? shared->parts() : cast.call(x, trained.has_value());
    TORCH_CHECK_VALUE(!trained || parts.size() == 4, "linear: the input was cast only one way");

    // The weight's parts, since a hook that offloads what is saved would decode the weight itself.
    variable_list saved;
    if (x.requires_grad()) saved.assign(weight.begin(), weight.end());
    if (trained) saved.insert(saved.end(), parts.begin() + 2, parts.end());
    context->save_for_backward(std::move(saved));
    // Each input that needs a gradient has its dtype here.
    if (x.requires_grad()) context->saved_data["x"] = x.scalar_type();
    if (trained) context->saved_data["weight"] = trained->scalar_type();
    if (bias && bias->requires_grad()) context->saved_data["bias"] = bias->scalar_type();

    std::vector<c10::SymInt> shape = x.sym_sizes().vec();
    shape.back() = weight[0].sym_size(0);
    return multiply.call(at::TensorList(parts).slice(0, 2), weight, bias, shape, dtype);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const auto multiply =
        operator_named<decltype(multiply_backward)>("fp8comm::tile_linear_backward");
    TORCH_CHECK(!at::GradMode::is_enabled(),
                "keep_fp8: backward has create_graph=True, but an FP8 linear has no second "
                "derivative; leave its weight out of keep_fp8");
    const auto wanted = [&](const char* input) -> std::optional<at::ScalarType> {
      const auto found = context->saved_data.find(input);
      if (found == context->saved_data.end()) return std::nullopt;
      return found->second.toScalarType();
    };
    const auto of_x = wanted("x");
    const auto of_weight = wanted("weight");
    const at::Tensor& gradient = gradients[0];
    const variable_list saved = context->get_saved_variables();
    variable_list results(4);
    if (of_x || of_weight) {
      const at::AutoDispatchBelowAutograd below_autograd;
      const at::TensorList parts(saved);
      const std::size_t split = of_x ? 2 : 0;
      const variable_list products =
          multiply.call(gradient, parts.slice(0, split), parts.slice(split),
                        of_x.value_or(at::kFloat), of_weight.value_or(at::kFloat));
      if (of_x) results[0] = products.front();
      if (of_weight) results[1] = products.back();
    }
    if (wanted("bias")) results[2] = gradient.reshape_symint({-1, gradient.sym_size(-1)}).sum(0);
    return results;
  }
};

at::Tensor traced_linear(const at::Tensor& x, const at::Tensor& codes, const at::Tensor& scales,
                         const std::optional<at::Tensor>& trained,
                         const std::optional<at::Tensor>& bias, at::ScalarType dtype) {
  return tile_linear(x, codes, scales, trained, bias, dtype, nullptr);
}

}  // namespace

at::Tensor tile_linear(const at::Tensor& x, const at::Tensor& codes, const at::Tensor& scales,
                       const std::optional<at::Tensor>& trained,
                       const std::optional<at::Tensor>& bias, at::ScalarType dtype,
                       const SharedCast* cast) {
  return TileLinear::apply(x, trained, bias, LinearConstants{{codes, scales}, cast, dtype});
}

TORCH_LIBRARY_FRAGMENT(fp8comm, library) {
  const auto define = [&](const char* schema, c10::DispatchKey key, auto* kernel) {
    library.def(schema, torch::dispatch(key, kernel), {at::Tag::pt2_compliant_tag});
  };
  constexpr auto kOpaque = c10::DispatchKey::CompositeExplicitAutograd;
  define("cast_two_ways(Tensor x, bool both_ways) -> Tensor[]", kOpaque, &cast_input);
  define(
      "tile_linear(Tensor[] x, Tensor[] weight, Tensor? bias, SymInt[] shape, ScalarType dtype) "
      "-> Tensor",
      kOpaque, &multiply_forward);
  // It is one operator so that no compiler transposes the weight in forward, and holds that copy.
  define(
      "tile_linear_backward(Tensor gradient, Tensor[] weight, Tensor[] x, ScalarType x_dtype, "
      "ScalarType weight_dtype) -> Tensor[]",
      kOpaque, &multiply_backward);
  // Tracers see through this one, to the three above.
  define(
      "linear(Tensor x, Tensor codes, Tensor scales, Tensor? trained, Tensor? bias, "
      "ScalarType dtype) -> Tensor",
      c10::DispatchKey::CompositeImplicitAutograd, &traced_linear);
}

}  // namespace fp8comm::plugin
