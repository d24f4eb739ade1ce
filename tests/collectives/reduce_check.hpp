#pragma once

#include <functional>
#include <optional>
#include <span>
#include <variant>

#include "tests/support/buffer.hpp"
#include "tests/support/group.hpp"
#include "tests/support/samples.hpp"

namespace fp8comm::test {

enum class Kind : std::uint8_t { scatter, all, root };

struct ReduceCase {
  std::vector<Floats> inputs;  ///< By rank.
  Shape shape;
  std::optional<Recipe> recipe;
  std::vector<std::int64_t> sizes;
  DType input = DType::bf16;
  DType output = DType::bf16;
  std::size_t input_offset = 0;
  std::size_t output_offset = 0;
};

/// FP8, or the wide type of the inputs, which nothing rounds on their way.
using Wire = std::variant<Recipe, DType>;

/// The sum that `owner` forms of the ranks' slices.
Floats sum_at(int owner, const std::vector<Floats>& slices, const Shape& shape, const Wire& wire,
              ReduceOp op, const Communicator& communicator);

/// Rank r's input is `make(r)`.
ReduceCase reduce_case(const Communicator& communicator, const Shape& shape,
                       std::optional<Recipe> recipe, const std::function<Floats(int)>& make);

ReduceCase random_reduce_case(Sampler& sampler, Kind kind, int ranks, std::int64_t most_elements);

/// One call for all cases, with the last rank as the root. Returns this rank's outputs.
std::vector<Floats> run_reductions(std::span<const ReduceCase> cases, Kind kind, ReduceOp op,
                                   Communicator& communicator, Stream stream);

inline Floats run_reduction(const ReduceCase& one, Kind kind, ReduceOp op,
                            Communicator& communicator, Stream stream) {
  return run_reductions(std::span(&one, 1), kind, op, communicator, stream)[0];
}

/// The same, of quantized cases, compared with the oracle.
void check_reductions(std::span<const ReduceCase> cases, Kind kind, ReduceOp op,
                      Communicator& communicator, Stream stream);

/// Collective: whether all ranks hold the same bits.
testing::AssertionResult same_everywhere(const Floats& values, Communicator& communicator,
                                         Stream stream);

}  // namespace fp8comm::test
