#include "src/fsdp/layout.hpp"

#include <algorithm>

#include "src/collectives/fallback.hpp"
#include "src/runtime/dtypes.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail {
namespace {

Route route_of(const Parameter& parameter, DType from, DType to,
               const std::optional<Recipe>& recipe) {
  if (!recipe || numel(parameter.shape) == 0) return {};
  Payload payload{parameter.shape, from, to};
  if (parameter.exempt) payload.exemption = parameter.exempt_reason;
  if (parameter.role == fsdp::Role::buffer) payload.exemption = "buffer";
  const std::string_view reason = fallback_reason(payload, *recipe);
  return {reason.empty(), std::string(reason)};
}

std::vector<std::int64_t> chunk_sizes(const Shape& shape, int dim, int ranks) {
  const std::int64_t most = ceil_div<std::int64_t>(shape[dim], ranks);
  std::vector<std::int64_t> sizes(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    sizes[rank] = std::clamp<std::int64_t>(shape[dim] - rank * most, 0, most);
  return sizes;
}

int shard_dim(const Shape& shape, int dim) {
  numel(shape);
  FP8COMM_REQUIRE(!shape.empty(), "it has no dimensions to divide; give it shape [1]");
  return resolve_dim(dim, shape);
}

}  // namespace

Route weight_route(const Parameter& parameter, const std::optional<Recipe>& recipe) {
  if (!parameter.keep_fp8)
    return route_of(parameter, parameter.shard_dtype, parameter.dtype, recipe);
  FP8COMM_REQUIRE(recipe, "keep_fp8 needs a recipe for the weights");
  FP8COMM_REQUIRE(!parameter.exempt && parameter.role != fsdp::Role::buffer,
                  "it has keep_fp8, but an exempt parameter or a buffer is never quantized");
  require_wide(parameter.shard_dtype, "the shard");
  require_valid(*recipe, parameter.shape);
  require_whole_bytes(recipe->dtype);
  return {.quantized = true};
}

Route gradient_route(const Parameter& parameter, DType dtype, const std::optional<Recipe>& recipe) {
  return route_of(parameter, dtype, dtype, recipe);
}

Encoding encoding_of(const Route& route, DType dtype, const std::optional<Recipe>& recipe) {
  if (!route.quantized || !recipe) return {Source::bytes, {}, dtype};
  return {Source::quantize, *recipe, recipe->dtype};
}

TensorSpec shard_parameter(const Shape& shape, int dim, int ranks) {
  dim = shard_dim(shape, dim);
  return divide(shape, dim, chunk_sizes(shape, dim, ranks), ranks, {"it"});
}

Shape shard_shape(const Parameter& parameter, int rank, int ranks) {
  const int dim = shard_dim(parameter.shape, parameter.dim);
  return shard_shape(parameter.shape, dim, chunk_sizes(parameter.shape, dim, ranks), rank, ranks);
}

Shape padded_shape(const Parameter& parameter, int ranks) {
  Shape padded = parameter.shape;
  std::int64_t& length = padded[shard_dim(padded, parameter.dim)];
  length = round_up<std::int64_t>(length, ranks);
  return padded;
}

}  // namespace fp8comm::detail
