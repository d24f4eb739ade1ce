#pragma once

#include <vector>

#include "tests/support/buffer.hpp"
#include "tests/support/group.hpp"
#include "tests/support/samples.hpp"

namespace fp8comm::test {

/// Parameters with their whole values, the same on every rank.
struct Model {
  std::vector<fsdp::Parameter> parameters;
  std::vector<Floats> values;
  fsdp::Recipes recipes;

  /// Named by its number, and holding pattern() unless values are given.
  fsdp::Parameter& add(const Shape& shape, Floats content = {});

  [[nodiscard]] fsdp::Unit make_unit(Communicator& communicator, Stream stream) const;
  void load(fsdp::Unit& unit, Stream stream) const;

  /// Compares every weight of an unsharded unit with the oracle.
  void check_weights(fsdp::Unit& unit, Stream stream) const;
};

Model random_model(Sampler& sampler, int parameters);

/// The rule for what travels in FP8, as the manual gives it.
bool is_quantized(const fsdp::Parameter& parameter, DType wide,
                  const std::optional<Recipe>& recipe);

/// A rank's shard of whole values, with its shape.
std::pair<Floats, Shape> shard_of(const Floats& whole, const fsdp::Parameter& parameter, int rank,
                                  int ranks);

Bytes read(const void* data, std::size_t bytes, Stream stream);
Floats read(const ConstTensor& tensor, Stream stream);
void write(const Tensor& tensor, const Floats& values, Stream stream);

}  // namespace fp8comm::test
