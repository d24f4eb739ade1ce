#pragma once

#include <optional>
#include <span>

#include "tests/support/buffer.hpp"
#include "tests/support/group.hpp"
#include "tests/support/samples.hpp"

namespace fp8comm::test {

enum class Form : std::uint8_t { bytes, round_trip, quantize, dequantize, scaled };

/// A whole tensor, which every rank knows, and how to gather it.
struct GatherCase {
  Floats values;
  Shape shape;
  Recipe recipe;
  std::vector<std::int64_t> sizes;
  int dim = 0;
  Form form = Form::round_trip;
  DType input = DType::bf16;
  DType output = DType::bf16;
  std::size_t input_offset = 0;
  std::size_t output_offset = 0;
};

/// One rank's memory for a case.
class Gathering {
 public:
  Gathering(GatherCase gathered, const Communicator& communicator, Stream stream);

  /// Compares the whole with the oracle.
  void check() const;

  [[nodiscard]] Floats values() const { return oracle::load(whole_->read(), case_.output); }
  [[nodiscard]] Floats scales() const { return oracle::load(whole_scale_->read(), DType::f32); }

  GatherItem item;

 private:
  [[nodiscard]] Shape shard_shape(int rank) const;
  [[nodiscard]] Quantized quantized_shard(int rank) const;
  [[nodiscard]] Bytes slice(const Bytes& whole, DType dtype, int rank) const;

  GatherCase case_;
  std::vector<std::int64_t> sizes_;
  std::optional<Buffer> shard_;
  std::optional<Buffer> shard_scale_;
  std::optional<Buffer> whole_;
  std::optional<Buffer> whole_scale_;
};

/// Gathers all cases in one call, and compares with the oracle.
void check_gathers(std::span<const GatherCase> cases, Communicator& communicator, Stream stream);

inline void check_gather(const GatherCase& one, Communicator& communicator, Stream stream) {
  check_gathers(std::span(&one, 1), communicator, stream);
}

/// As torch.chunk divides: the last ranks may get less, or nothing.
std::vector<std::int64_t> chunked(std::int64_t length, int ranks);

/// The pattern, in chunks of rows.
GatherCase pattern_case(const Shape& shape, const Communicator& communicator, Recipe recipe = {});

GatherCase random_case(Sampler& sampler, int ranks, std::int64_t most_elements);

/// Gathers up to four random cases in one call, and compares with the oracle.
void check_random_gathers(Sampler& sampler, Communicator& communicator, Stream stream);

}  // namespace fp8comm::test
