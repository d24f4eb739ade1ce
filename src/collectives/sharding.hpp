#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "fp8comm/items.hpp"
#include "kernels/formats.hpp"
#include "kernels/header.hpp"
#include "kernels/layout.hpp"
#include "src/runtime/hash.hpp"

// What the collectives' argument checks share. These throw InvalidArgument.

namespace fp8comm::detail {

using Input = std::variant<ConstTensor, ConstScaledTensor>;
using Output = std::variant<Tensor, ScaledTensor>;

/// What a rank does to its data to put it on the wire.
enum class Source : std::uint8_t { bytes, quantize, scaled };

struct Encoding {
  Source source = Source::bytes;
  Recipe recipe;
  DType dtype = DType::e4m3fn;  ///< On the wire.
};

/// How one tensor is encoded, and divided among the ranks.
struct Sharding : Encoding {
  Index whole{};
  int axis = 0;
  std::vector<std::int64_t> bounds;  ///< Rank r holds bounds[r] to bounds[r + 1] along `axis`.
  bool overflows = false;            ///< See GatherItem.

  [[nodiscard]] Box box_of(int rank) const;

  /// Whether each shard is one run of the whole's memory.
  [[nodiscard]] bool has_dense_shards() const;

  /// Where each dense shard starts, in elements of `width` bytes, and their end.
  [[nodiscard]] std::vector<std::size_t> byte_offsets(std::size_t width) const;

  /// The boundaries that lie inside a scale group, in order.
  [[nodiscard]] std::vector<std::int64_t> cuts() const;
};

/// This rank's memory at one end of a collective. `dtype` is that of a plain tensor.
struct End {
  const void* data = nullptr;
  const void* scale = nullptr;
  std::optional<DType> dtype;
  /// If not zero, a reduction's input is each rank's slice by itself, this many bytes apart.
  std::size_t slice_stride = 0;
};

template <class Variant>
const Shape& shape_of(const Variant& end) {
  return std::visit([](const auto& tensor) -> const Shape& { return tensor.shape; }, end);
}

template <class Variant>
End end_of(const Variant& end) {
  if (const auto* plain = std::get_if<0>(&end)) return {plain->data, nullptr, plain->dtype};
  return {std::get<1>(end).data, std::get<1>(end).scale};
}

/// The bytes of an element had it not been quantized; bf16's where neither end says.
inline std::size_t original_width(const End& from, const End& to) {
  return size_of(from.dtype.value_or(to.dtype.value_or(DType::bf16)));
}

/// What errors call a tensor that is divided, and its list of sizes.
struct Names {
  std::string_view tensor;
  std::string_view sizes = "sizes";
};

/// Along `dim`, which is in range. `sizes` is empty for equal shards.
Sharding divide(const Shape& shape, int dim, std::span<const std::int64_t> sizes, int ranks,
                Names names);

/// All of it is the root's.
Sharding give_to_root(const Index& whole, int root, int ranks);

/// The shape of a rank's shard, as divide() has accepted it.
Shape shard_shape(Shape whole, int dim, std::span<const std::int64_t> sizes, int rank, int ranks);

void require_rank(int rank, int ranks, std::string_view operation, std::string_view argument);

/// By the table at GatherItem. `from` and `to` name the two ends.
Encoding choose_encoding(const Input& input, const Output& output,
                         const std::optional<Recipe>& recipe, std::string_view from,
                         std::string_view to);

/// Whether `shard` is this rank's own part of `whole`.
bool is_in_place(const End& shard, const End& whole, const Sharding& sharding, int rank);

/// Collects the header of a call. There is none while all its items are plain bytes.
class HeaderMaker {
 public:
  explicit HeaderMaker(std::uint64_t call) { hash_.add(call); }

  /// `shape` and `bounds` are what all ranks must agree on.
  void add(const Encoding& encoding, std::span<const std::int64_t> shape,
           std::span<const std::int64_t> bounds, int dim = 0);

  /// Keeps apart tensors that are alike in all else.
  void add_name(std::string_view name) { hash_.add_text(name); }

  /// All but its sequence number.
  [[nodiscard]] std::optional<Header> header() const;
  /// The same, for a call that has one whatever its items.
  [[nodiscard]] Header sure_header() const;

 private:
  Hash hash_;
  std::optional<Recipe> first_;
};

}  // namespace fp8comm::detail
