#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "fp8comm/tensor.hpp"

// The tensors of a collective. A call takes a list of items, which may differ in all respects.
// Unless an item says otherwise, no output may overlap another, or an input.

namespace fp8comm {

/// One tensor of an all-gather. The types of `shard` and `whole` choose the form:
///
///   shard    whole    recipe
///   plain    plain    none    The bytes as they are, of any one dtype.
///   plain    plain    given   Quantize, gather and dequantize.
///   plain    scaled   none    Quantize with the whole's recipe, and gather.
///   scaled   plain    none    Gather, and dequantize each shard with its own scales.
///   scaled   scaled   none    Codes and scales as they are. No boundary may cut a scale group.
///
/// Where the gather quantizes, scale groups are those of the whole tensor.
struct GatherItem {
  std::variant<ConstTensor, ConstScaledTensor> shard;
  /// Overlaps nothing, except that a plain shard may be this rank's own part of a plain whole.
  std::variant<Tensor, ScaledTensor> whole;
  std::optional<Recipe> recipe;
  /// Counts from the end if negative.
  int dim = 0;
  /// Every rank's length along `dim`, of which any may be zero. Empty where they are all equal.
  std::vector<std::int64_t> sizes;
  /// For gradients: a value beyond the range of a plain whole is Inf, as in a reduction. Otherwise
  /// it saturates.
  bool overflows = false;
};

/// One tensor of a broadcast: the source at the root, which keeps it, and elsewhere the
/// destination.
struct BroadcastItem {
  std::variant<Tensor, ScaledTensor> tensor;
  /// Quantizes a plain tensor for the wire. Without it, bytes and scales travel as they are.
  std::optional<Recipe> recipe;
};

/// One tensor of an all-to-all along dimension 0. The types of `input` and `output` choose the
/// form, as in GatherItem.
///
/// Each slice, this rank's own included, is quantized by itself. So the slices of a scaled input or
/// output must not cut its scale groups, except that an input with `tensor` scaling sends its one
/// scale to every rank. A rank whose slices cut a group gets InvalidArgument, and the others then
/// wait for it.
struct AllToAllItem {
  std::variant<ConstTensor, ConstScaledTensor> input;
  std::variant<Tensor, ScaledTensor> output;
  std::optional<Recipe> recipe;
  /// The length of the slice for each rank, and from each. Empty where they are all equal.
  /// All ranks give sizes, or none does.
  std::vector<std::int64_t> input_sizes;
  std::vector<std::int64_t> output_sizes;
  bool overflows = false;  ///< As in GatherItem.
};

/// docs/collectives.md says which dtypes take which op. An item with a recipe takes sum and avg.
enum class ReduceOp : std::uint8_t { sum, avg, min, max, prod, bit_and, bit_or, bit_xor };

/// The enumerator's own spelling.
std::string_view name(ReduceOp op);

/// One tensor of a reduction.
struct ReduceItem {
  ConstTensor input;
  /// May be the input, or in a reduce-scatter this rank's own slice of it.
  Tensor output;
  /// Quantizes what crosses the wire. The input and the output must then be f32, bf16 or f16, and
  /// may differ. Items of those dtypes without a recipe travel in the same message as those with
  /// one.
  std::optional<Recipe> recipe;
  /// For a reduce-scatter: every rank's length along dimension 0. Empty where they are all equal.
  std::vector<std::int64_t> sizes;
};

/// One tensor to send to a rank, whose ReceiveItem must have the same count of bytes.
struct SendItem {
  ConstTensor tensor;
  int to = 0;
};

struct ReceiveItem {
  Tensor tensor;
  int from = 0;
};

}  // namespace fp8comm
