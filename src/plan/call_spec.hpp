#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fp8comm/items.hpp"
#include "kernels/formats.hpp"
#include "kernels/layout.hpp"
#include "src/plan/address.hpp"

// A collective's arguments, checked and without their pointers. The plan, the header of its
// messages and the comparison of Options::check are all derived from this one description.

namespace fp8comm::detail {

/// What a rank does to its data to put it on the wire.
enum class Source : std::uint8_t { bytes, quantize, scaled };

struct Encoding {
  Source source = Source::bytes;
  Recipe recipe;
  DType dtype = DType::e4m3fn;  ///< On the wire.
};

/// This rank's input or output.
struct Operand {
  Address data;
  std::optional<DType> dtype;  ///< Unset if it holds codes and scales.
  /// If not zero, a reduction's input is each rank's slice by itself, this many bytes apart.
  std::size_t slice_stride = 0;
};

/// One tensor of a collective: how it is encoded, and divided among the ranks.
struct TensorSpec : Encoding {
  Index whole{};
  int axis = 0;
  std::vector<std::int64_t> bounds;  ///< Rank r holds bounds[r] to bounds[r + 1] along `axis`.
  // As the caller gave them, and as all ranks must.
  Shape shape;
  int dim = 0;

  Operand input;
  Operand output;
  bool overflows = false;  ///< See GatherItem.

  void encode(const Encoding& encoding) { static_cast<Encoding&>(*this) = encoding; }

  [[nodiscard]] Box box_of(int rank) const;

  /// Whether each shard is one run of the whole's memory.
  [[nodiscard]] bool has_dense_shards() const;

  /// Where each dense shard starts, in elements of `width` bytes, and their end.
  [[nodiscard]] std::vector<std::size_t> byte_offsets(std::size_t width) const;

  /// The boundaries that lie inside a scale group, in order.
  [[nodiscard]] std::vector<std::int64_t> cuts() const;

  /// The bytes of an element had it not been quantized; bf16's where neither operand says.
  [[nodiscard]] std::size_t original_width() const {
    return size_of(input.dtype.value_or(output.dtype.value_or(DType::bf16)));
  }
};

struct CallSpec {
  std::string_view operation;  ///< A literal.
  std::vector<TensorSpec> items;
  /// Where only pairs of ranks agree on sizes: `items` divide what this rank sends, and these what
  /// it receives.
  std::vector<TensorSpec> received;
  std::optional<int> root;
  std::optional<ReduceOp> op;
  float divisor = 1;
  bool shares_results = false;  ///< It is an all-reduce.
  bool always_has_header = false;
  // What a call adds to Stats besides its transfers.
  std::size_t original_bytes = 0;
  std::map<std::string, std::size_t> fallbacks;

  [[nodiscard]] bool has_header() const;
  [[nodiscard]] bool is_stochastic() const;
};

/// What errors call a tensor that is divided, and its list of sizes.
struct Names {
  std::string_view tensor;
  std::string_view sizes = "sizes";
};

/// Along `dim`, which is in range. `sizes` is empty for equal shards. Throws InvalidArgument.
TensorSpec divide(const Shape& shape, int dim, std::span<const std::int64_t> sizes, int ranks,
                  Names names);

/// All of it is the root's. The result lacks its `shape`.
TensorSpec give_to_root(const Index& whole, int root, int ranks);

/// The shape of a rank's shard, as divide() has accepted it.
Shape shard_shape(Shape whole, int dim, std::span<const std::int64_t> sizes, int rank, int ranks);

}  // namespace fp8comm::detail
