#include "fp8comm/cast.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "src/runtime/arguments.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/hash.hpp"
#include "src/runtime/launch.hpp"
#include "src/runtime/require.hpp"
#include "src/runtime/rng.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm {
namespace {

using detail::Piece;
using detail::TensorChecker;

Piece whole_piece(const ConstTensor& wide, const Recipe& recipe) {
  const detail::Index extent = detail::extent_of(wide.shape);
  Piece piece = detail::cast_piece(wide.data, wide.dtype, extent, {{}, extent}, recipe);
  piece.amax_strides = detail::dense_strides(detail::group_counts(extent, recipe.scaling));
  return piece;
}

Piece whole_piece(const ConstTensor& wide, const ConstScaledTensor& scaled) {
  FP8COMM_REQUIRE(wide.shape == scaled.shape,
                  "the wide tensor has shape {} and the scaled one {}; they must be equal",
                  detail::describe(wide.shape), detail::describe(scaled.shape));
  Piece piece = whole_piece(wide, scaled.recipe);
  piece.codes = detail::mutable_bytes(scaled.data);
  piece.scales = detail::mutable_bytes(scaled.scale);
  return piece;
}

std::uint32_t* magnitudes(const void* data) {
  return reinterpret_cast<std::uint32_t*>(detail::mutable_bytes(data));
}

std::size_t group_count(const Piece& piece) {
  return detail::volume(detail::group_counts(piece.extent, piece.scaling));
}

bool has_large_groups(const Piece& piece) {
  return detail::has_large_groups(piece.scaling, piece.extent[detail::kColumnAxis]);
}

/// Counts how often each seed has been used on each device, so that the nth use gives the same
/// random numbers on all of them. A call that fails before commit() gives its counts back.
class SeedCounter {
 public:
  explicit SeedCounter(Stream stream) : device_(stream.device) {}
  SeedCounter(const SeedCounter&) = delete;
  SeedCounter& operator=(const SeedCounter&) = delete;
  ~SeedCounter() {
    if (taken_.empty()) return;
    const std::scoped_lock lock(mutex());
    for (std::uint64_t* count : taken_) --*count;
  }

  std::uint64_t take(std::uint64_t seed) {
    static std::map<std::pair<int, std::uint64_t>, std::uint64_t> counts;
    const std::scoped_lock lock(mutex());
    return (*taken_.emplace_back(&counts[{device_, seed}]))++;
  }

  void commit() { taken_.clear(); }

 private:
  static std::mutex& mutex() {
    static std::mutex shared;
    return shared;
  }

  int device_;
  std::vector<std::uint64_t*> taken_;
};

bool is_stochastic(const QuantizeItem& item) { return item.output.recipe.stochastic; }

bool is_empty(const Piece& piece) { return detail::volume(piece.extent) == 0; }

/// In a format without NaN, only a group's scale can show that an element is not finite. So such a
/// piece needs a copy of the caller's amax, of this size, with NaN for those groups.
std::size_t marked_amax_bytes(const Piece& piece) {
  const bool has_nan = detail::format_row(piece.format).nan != detail::NanRule::none;
  return piece.amax == nullptr || has_nan ? 0 : group_count(piece) * sizeof *piece.amax;
}

void mark_non_finite_groups(std::span<Piece> pieces, std::byte* copies, Stream stream) {
  std::vector<Piece> to_mark;
  for (Piece& piece : pieces) {
    const std::size_t bytes = marked_amax_bytes(piece);
    if (bytes == 0) continue;
    detail::copy_bytes(copies, piece.amax, bytes, stream);
    piece.amax = reinterpret_cast<std::uint32_t*>(copies);
    copies += bytes;
    if (detail::volume(piece.extent) > 0) to_mark.emplace_back(piece).marks_non_finite = true;
  }
  detail::run_amax(std::move(to_mark), stream);
}

}  // namespace

void amax(std::span<const AmaxItem> items, Stream stream) {
  std::vector<Piece> pieces;
  TensorChecker checker("amax", stream);
  checker.check_items(items.size(), [&](std::size_t i) {
    const auto& [input, scaling, output] = items[i];
    detail::require_wide(input.dtype, "input");
    checker.add(input, TensorChecker::kRead, "input");
    const Shape groups = scale_shape(input.shape, scaling);
    if (numel(input.shape) == 0 && output == nullptr) return;
    checker.add(ConstTensor{output, DType::f32, groups}, TensorChecker::kWrite, "output");
    pieces.push_back(whole_piece(input, Recipe{scaling}));
    pieces.back().amax = magnitudes(output);
  });

  const detail::gpu::DeviceGuard guard(stream);
  for (const Piece& piece : pieces) {
    if (has_large_groups(piece) || is_empty(piece)) {
      detail::zero_bytes(piece.amax, group_count(piece) * sizeof(float), stream);
    }
  }
  std::erase_if(pieces, is_empty);
  detail::run_amax(std::move(pieces), stream);
}

void quantize(std::span<const QuantizeItem> items, Stream stream, Allocator* allocator) {
  std::vector<Piece> pieces;
  std::size_t marked_bytes = 0;
  TensorChecker checker("quantize", stream);
  checker.check_items(items.size(), [&](std::size_t i) {
    const auto& [input, output, amax] = items[i];
    detail::require_wide(input.dtype, "input");
    detail::require_valid(output.recipe, output.shape);
    checker.add(input, TensorChecker::kRead, "input");
    checker.add(output, TensorChecker::kWrite, "output");
    if (amax != nullptr) {
      checker.add(ConstTensor{amax, DType::f32, scale_shape(output.shape, output.recipe.scaling)},
                  TensorChecker::kRead, "amax");
    }
    Piece piece = whole_piece(input, output);
    piece.amax = magnitudes(amax);
    // It is hashed below, once the call is accepted.
    if (piece.stochastic) piece.rng_offset = output.recipe.seed;
    if (piece.scales == nullptr || group_count(piece) == 0) return;
    pieces.push_back(piece);
    marked_bytes += marked_amax_bytes(piece);
  });

  const detail::gpu::DeviceGuard guard(stream);
  Allocator& memory = allocator != nullptr ? *allocator : *detail::default_allocator();
  const detail::Workspace table(memory, detail::amax_bytes(pieces), stream);
  const detail::Workspace marked(memory, marked_bytes, stream);
  mark_non_finite_groups(pieces, marked.data(), stream);
  const auto source = detail::rng_key_source.load();
  const detail::RngKey key = source != nullptr && std::ranges::any_of(items, is_stochastic)
                                 ? source(stream)
                                 : detail::RngKey{};
  SeedCounter counter(stream);
  std::uint64_t number = key.value;
  for (Piece& piece : pieces) {
    const std::uint64_t seed = piece.rng_offset;
    if (piece.stochastic)
      piece.rng_offset = detail::hash_of(seed, source != nullptr ? number++ : counter.take(seed));
  }
  detail::run_quantize(std::move(pieces), {.device_rng_offset = key.on_device.get()}, table.data(),
                       stream);
  counter.commit();
}

void dequantize(std::span<const DequantizeItem> items, Stream stream) {
  std::vector<Piece> pieces;
  TensorChecker checker("dequantize", stream);
  checker.check_items(items.size(), [&](std::size_t i) {
    const auto& [input, output] = items[i];
    detail::require_wide(output.dtype, "output");
    detail::require_valid(input.recipe, input.shape);
    checker.add(input, TensorChecker::kRead, "input");
    checker.add(output, TensorChecker::kWrite, "output");
    pieces.push_back(whole_piece(output, input));
  });

  std::erase_if(pieces, is_empty);
  const detail::gpu::DeviceGuard guard(stream);
  detail::run_unpack(std::move(pieces), {}, stream);
}

}  // namespace fp8comm
