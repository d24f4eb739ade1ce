#include "src/collectives/items.hpp"

#include "src/runtime/dtypes.hpp"

namespace fp8comm::detail {
namespace {

template <class Variant>
std::optional<DType> plain_dtype_of(const Variant& tensor) {
  const auto* plain = std::get_if<0>(&tensor);
  return plain != nullptr ? std::optional(plain->dtype) : std::nullopt;
}

Encoding choose_encoding(const Input& input, const Output& output,
                         const std::optional<Recipe>& recipe, std::string_view from,
                         std::string_view to) {
  const auto* plain_input = std::get_if<ConstTensor>(&input);
  const auto* plain_output = std::get_if<Tensor>(&output);
  const bool both_plain = plain_input != nullptr && plain_output != nullptr;
  if (both_plain && !recipe) {
    FP8COMM_REQUIRE(plain_input->dtype == plain_output->dtype,
                    "{} has dtype {} and {} {}; without a recipe they must be equal", from,
                    name(plain_input->dtype), to, name(plain_output->dtype));
    return {Source::bytes, {}, plain_input->dtype};
  }
  FP8COMM_REQUIRE(both_plain || !recipe,
                  "a scaled tensor brings its own recipe; leave the item's unset");
  if (plain_input != nullptr) require_wide(plain_input->dtype, from);
  if (plain_output != nullptr) require_wide(plain_output->dtype, to);
  const Recipe& chosen = recipe                   ? *recipe
                         : plain_input != nullptr ? std::get<ScaledTensor>(output).recipe
                                                  : std::get<ConstScaledTensor>(input).recipe;
  require_valid(chosen, shape_of(input));
  if (!both_plain) require_whole_bytes(chosen.dtype);
  FP8COMM_REQUIRE(
      plain_output != nullptr || std::get<ScaledTensor>(output).recipe == chosen,
      "{} and {} have different recipes; codes travel as they are, so they must be equal", from,
      to);
  return {plain_input != nullptr ? Source::quantize : Source::scaled, chosen, chosen.dtype};
}

}  // namespace

void set_operands(TensorSpec& spec, std::size_t item, const Input& input, const Output& output,
                  const std::optional<Recipe>& recipe, std::string_view from, std::string_view to) {
  spec.encode(choose_encoding(input, output, recipe, from, to));
  spec.input = {input_of(item), plain_dtype_of(input)};
  spec.output = {output_of(item), plain_dtype_of(output)};
}

bool is_in_place(const void* shard, const void* whole, const TensorSpec& spec, int rank) {
  if (!spec.input.dtype || spec.input.dtype != spec.output.dtype) return false;
  const Box box = spec.box_of(rank);
  const auto offset =
      reinterpret_cast<std::uintptr_t>(shard) - reinterpret_cast<std::uintptr_t>(whole);
  return offset == dot(box.origin, dense_strides(spec.whole)) * size_of(*spec.input.dtype) &&
         (spec.has_dense_shards() || box.extent == spec.whole);
}

}  // namespace fp8comm::detail
