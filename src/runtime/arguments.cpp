#include "src/runtime/arguments.hpp"

#include <algorithm>

#include "fp8comm/stream.hpp"
#include "kernels/packing.hpp"
#include "src/runtime/limits.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail {

std::string describe(std::span<const std::int64_t> lengths) {
  return fmt::format("[{}]", fmt::join(lengths, ", "));
}

int resolve_dim(int dim, std::span<const std::int64_t> shape) {
  const auto dims = static_cast<int>(shape.size());
  FP8COMM_REQUIRE(dim >= -dims && dim < dims, "dim is {}; shape {} takes {} to {}", dim,
                  describe(shape), -dims, dims - 1);
  return dim < 0 ? dim + dims : dim;
}

void require_cuda_device(int device, std::string_view operation) {
  static const int count = cuda_device_count();
  FP8COMM_REQUIRE(device >= 0 && device < count,
                  "{}: the CUDA device is {}, but this machine shows {} devices", operation, device,
                  count);
}

void require_fixed_stream(Stream stream) {
  constexpr std::uintptr_t kPerThread = 2;
  FP8COMM_REQUIRE(reinterpret_cast<std::uintptr_t>(stream.handle) != kPerThread,
                  "the stream is cudaStreamPerThread, which differs among threads; create one");
}

void require_rank_limit(int size) {
  FP8COMM_REQUIRE(size <= limits::kRanks, "a communicator has {} ranks; the limit is {}", size,
                  limits::kRanks);
}

void require_rank(int rank, int ranks, std::string_view operation, std::string_view argument) {
  FP8COMM_REQUIRE(rank >= 0 && rank < ranks, "{}: {} is {}; it takes a rank from 0 to {}",
                  operation, argument, rank, ranks - 1);
}

void require_wide(DType dtype, std::string_view argument) {
  FP8COMM_REQUIRE(is_wide(dtype), "{} has dtype {}; casts take f32, bf16 or f16", argument,
                  name(dtype));
}

void require_valid(const Recipe& recipe, const Shape& shape) {
  if (!find_format(recipe.dtype)) {
    std::array<std::string_view, kFormats.size()> names;
    std::ranges::transform(kFormats, names.begin(),
                           [](const auto& row) { return name(row.dtype); });
    throw InvalidArgument(fmt::format("the recipe has dtype {}; it takes {}", name(recipe.dtype),
                                      fmt::join(names, " or ")));
  }
  scale_shape(shape, recipe.scaling);
}

void TensorChecker::add(const ConstTensor& tensor, Access access, std::string_view argument) {
  add(tensor.data, numel(tensor.shape), tensor.dtype, access, argument, "");
}

void TensorChecker::add(const Tensor& tensor, Access access, std::string_view argument) {
  add(tensor.data, numel(tensor.shape), tensor.dtype, access, argument, "");
}

void TensorChecker::add(const ConstScaledTensor& tensor, Access access, std::string_view argument) {
  const std::int64_t count = numel(tensor.shape);
  add(tensor.data, storage_bytes(tensor.recipe.dtype, tensor.shape), DType::u8, access, argument,
      ".data");
  if (count == 0 && tensor.scale == nullptr) return;
  const Scaling scaling = tensor.recipe.scaling;
  add(tensor.scale, numel(scale_shape(tensor.shape, scaling)), scale_dtype(scaling), access,
      argument, ".scale");
}

void TensorChecker::add(const void* data, std::int64_t count, DType dtype, Access access,
                        std::string_view argument, std::string_view member) {
  const std::size_t width = size_of(dtype);
  if (count == 0) return;
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  FP8COMM_REQUIRE(data != nullptr, "{}{} is null, but has {} elements", argument, member, count);
  FP8COMM_REQUIRE((begin & (width - 1)) == 0, "{}{} is at {}; {} needs an alignment of {} bytes",
                  argument, member, data, name(dtype), width);
  const std::size_t bytes = count * width;
  bytes_ += bytes;
  FP8COMM_REQUIRE(bytes_ <= limits::kCallBytes,
                  "with {}{}, the call's tensors have {} bytes; the limit is {}", argument, member,
                  bytes_, limits::kCallBytes);
  ranges_.push_back({begin, begin + bytes, access, item_, argument, member});
}

std::string TensorChecker::prefix(std::size_t count) const {
  return count == 1 ? fmt::format("{}: ", operation_)
                    : fmt::format("{}: item {}: ", operation_, item_);
}

void TensorChecker::require_on_device(const void* data, std::string_view argument) {
  const auto mismatch = device_check_.mismatch(reinterpret_cast<std::uintptr_t>(data));
  FP8COMM_REQUIRE(!mismatch, "{} {}", argument, *mismatch);
}

void TensorChecker::require_item_limit(std::size_t count) const {
  FP8COMM_REQUIRE(count <= limits::kItems, "{}: there are {} tensors; the limit is {}", operation_,
                  count, limits::kItems);
}

void TensorChecker::check_ranges() {
  std::sort(ranges_.begin(), ranges_.end(),
            [](const Range& a, const Range& b) { return a.begin < b.begin; });
  const Range* furthest = nullptr;
  const Range* last_write = nullptr;
  for (const Range& range : ranges_) {
    const auto mismatch = device_check_.mismatch(range.begin);
    FP8COMM_REQUIRE(!mismatch, "{}: {}{} of item {} {}", operation_, range.argument, range.member,
                    range.item, *mismatch);
    const Range* conflict = range.access == kWrite ? furthest : last_write;
    FP8COMM_REQUIRE(conflict == nullptr || conflict->end <= range.begin,
                    "{}: {}{} of item {} overlaps {}{} of item {}; an output needs its own memory",
                    operation_, range.argument, range.member, range.item, conflict->argument,
                    conflict->member, conflict->item);
    if (furthest == nullptr || range.end > furthest->end) furthest = &range;
    if (range.access == kWrite) last_write = &range;
  }
}

}  // namespace fp8comm::detail
