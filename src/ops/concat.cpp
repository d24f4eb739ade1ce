#include "fp8comm/concat.hpp"

#include <algorithm>
#include <optional>

#include "src/runtime/arguments.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/launch.hpp"
#include "src/runtime/limits.hpp"
#include "src/runtime/require.hpp"

// Both directions relate one whole to a list of items, and differ only in which side is written.

namespace fp8comm {
namespace {

using detail::CopyList;
using detail::describe;
using detail::TensorChecker;
using Lengths = std::span<const std::int64_t>;

enum class Direction : std::uint8_t { concat, split };

std::size_t resolve(int dim, Lengths shape) {
  FP8COMM_REQUIRE(!shape.empty(),
                  "a tensor of shape [] has no dimension to cut; give it shape [1]");
  return detail::resolve_dim(dim, shape);
}

/// Returns the item's length along `dim`.
std::int64_t require_fit(Lengths item, Lengths whole, std::size_t dim) {
  bool fits = item.size() == whole.size();
  for (std::size_t i = 0; fits && i < item.size(); ++i) fits = i == dim || item[i] == whole[i];
  FP8COMM_REQUIRE(fits, "shape {} does not fit {}; they may differ only in dimension {}",
                  describe(item), describe(whole), dim);
  FP8COMM_REQUIRE(item[dim] >= 0, "shape {} has a negative length", describe(item));
  return item[dim];
}

/// From a tensor's first byte to its last. An empty one has all zeros.
struct AddressRange {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
};

/// Checks the pointer and strides of a tensor whose shape is known to be valid.
AddressRange range_of(const StridedTensor& tensor, std::int64_t width, std::string_view what) {
  constexpr std::int64_t kFurthest = std::int64_t{1} << 56;
  const auto& [data, dtype, shape, strides] = tensor;
  FP8COMM_REQUIRE(strides.empty() || strides.size() == shape.size(),
                  "{} has strides {} for shape {}; it takes one for each dimension, or none", what,
                  describe(strides), describe(shape));
  std::int64_t count = 1;
  for (const std::int64_t length : shape) count *= length;
  if (count == 0) return {};

  std::int64_t last = strides.empty() ? count - 1 : 0;
  for (std::size_t i = 0; i < strides.size(); ++i) {
    std::int64_t step = 0;
    FP8COMM_REQUIRE(strides[i] >= 0 && !__builtin_mul_overflow(shape[i] - 1, strides[i], &step) &&
                        step <= kFurthest - last,
                    "{} has strides {}; they must not be negative, or reach beyond 2^56 elements",
                    what, describe(strides));
    last += step;
  }
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  FP8COMM_REQUIRE(data != nullptr, "{} is null, but has {} elements", what, count);
  FP8COMM_REQUIRE((begin & (width - 1)) == 0, "{} is at {}; {} needs an alignment of {} bytes",
                  what, data, name(dtype), width);
  return {begin, begin + (last + 1) * width};
}

/// The whole's codes or its scales, and how far the items have come along it.
class Whole {
 public:
  Whole(const StridedTensor& tensor, Direction direction, std::string_view what)
      : data_(static_cast<const std::byte*>(tensor.data)),
        dtype_(tensor.dtype),
        width_(static_cast<std::int64_t>(size_of(dtype_))),
        shape_(tensor.shape.begin(), tensor.shape.end()),
        strides_(tensor.strides.begin(), tensor.strides.end()),
        direction_(direction),
        what_(what) {
    numel(shape_);
    range_ = range_of(tensor, width_, what);
    if (!strides_.empty()) return;
    strides_.resize(shape_.size(), 1);
    for (std::size_t i = shape_.size(); i-- > 1;) strides_[i - 1] = strides_[i] * shape_[i];
  }

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] std::int64_t offset() const { return offset_; }

  /// Adds the copy between an item and the next stretch along `dim`, and returns the item's range.
  AddressRange take(const StridedTensor& item, std::size_t dim, CopyList& copies) {
    FP8COMM_REQUIRE(item.dtype == dtype_, "the dtype is {}, but the {} has {}", name(item.dtype),
                    role(), name(dtype_));
    const std::int64_t length = require_fit(item.shape, shape_, dim);
    FP8COMM_REQUIRE(length <= shape_[dim] - offset_,
                    "a length of {} from {} on runs past the {}'s {} in dimension {}", length,
                    offset_, role(), shape_[dim], dim);
    const AddressRange range = pair(item, dim, offset_, copies);
    offset_ += length;
    return range;
  }

  /// The same for an item that is as large as the whole.
  AddressRange copy_all(const StridedTensor& item, CopyList& copies) const {
    return pair(item, 0, 0, copies);
  }

  void require_apart(const AddressRange& item) const {
    FP8COMM_REQUIRE(item.end <= range_.begin || range_.end <= item.begin,
                    "it overlaps the {}'s {}; an output needs its own memory", role(), what_);
  }

  void require_covered(std::size_t dim) const {
    FP8COMM_REQUIRE(offset_ == shape_[dim],
                    "the lengths in dimension {} add up to {}, but the {} has {}", dim, offset_,
                    role(), shape_[dim]);
  }

 private:
  [[nodiscard]] std::string_view role() const {
    return direction_ == Direction::concat ? "output" : "input";
  }

  AddressRange pair(const StridedTensor& item, std::size_t dim, std::int64_t at,
                    CopyList& copies) const {
    const AddressRange range = range_of(item, width_, what_);
    if (range.end == 0) return range;
    require_apart(range);
    const CopyList::Side ours{data_ + (at == 0 ? 0 : at * strides_[dim] * width_), strides_};
    const CopyList::Side theirs{item.data, item.strides};
    const bool written = direction_ == Direction::concat;
    copies.add(written ? theirs : ours, written ? ours : theirs, item.shape, width_);
    return range;
  }

  const std::byte* data_;
  DType dtype_;
  std::int64_t width_;
  Shape shape_;
  Shape strides_;
  Direction direction_;
  std::string_view what_;
  AddressRange range_;
  std::int64_t offset_ = 0;
};

class PlainPlan {
 public:
  PlainPlan(const StridedTensor& whole, int dim, Direction direction)
      : whole_(whole, direction, "data"), dim_(resolve(dim, whole.shape)) {}

  void add(const StridedTensor& item, CopyList& copies) { whole_.take(item, dim_, copies); }
  void finish(CopyList&) const { whole_.require_covered(dim_); }

 private:
  Whole whole_;
  std::size_t dim_;
};

class ScaledPlan {
 public:
  ScaledPlan(const StridedScaledTensor& whole, int dim, Direction direction)
      : recipe_(whole.recipe),
        direction_(direction),
        codes_(codes_of(whole), direction, "data"),
        dim_(resolve(dim, whole.shape)) {
    detail::require_valid(recipe_, codes_.shape());
    const auto behind = static_cast<int>(whole.shape.size() - 1 - dim_);
    group_ = detail::group_extent(recipe_.scaling)[std::max(detail::kColumnAxis - behind, 0)];
    if (whole.scale == nullptr && is_empty(whole)) return;
    scales_.emplace(scales_of(whole, scale_shape(codes_.shape(), recipe_.scaling)), direction,
                    "scale");
  }

  void add(const StridedScaledTensor& item, CopyList& copies) {
    const Recipe& recipe = item.recipe;
    FP8COMM_REQUIRE(recipe.scaling == recipe_.scaling && recipe.dtype == recipe_.dtype &&
                        recipe.pow2 == recipe_.pow2,
                    "the recipe is {}, not {}; quantize all with one recipe", describe(recipe),
                    describe(recipe_));
    const std::int64_t start = codes_.offset();
    const AddressRange range = codes_.take(codes_of(item), dim_, copies);
    if (!scales_) return;
    scales_->require_apart(range);
    if (group_ == detail::kUnbounded) return copy_shared_scales(item, copies);

    FP8COMM_REQUIRE(item.shape[dim_] == 0 || start % group_ == 0,
                    "it starts at {} in dimension {}, inside a group of {} scaling; give all but "
                    "the last a multiple of {} there, use a dimension further out, or dequantize "
                    "first",
                    start, dim_, name(recipe_.scaling), group_);
    const Shape shape = scale_shape({item.shape.begin(), item.shape.end()}, recipe_.scaling);
    codes_.require_apart(scales_->take(scales_of(item, shape), dim_, copies));
  }

  void finish(CopyList& copies) const {
    codes_.require_covered(dim_);
    if (scale_owner_) copy_all(*scale_owner_, copies);
  }

 private:
  static bool is_empty(const StridedScaledTensor& tensor) {
    return std::ranges::find(tensor.shape, 0) != tensor.shape.end();
  }

  static std::string describe(const Recipe& recipe) {
    return fmt::format("{} {}{}", name(recipe.scaling), name(recipe.dtype),
                       recipe.pow2 ? " with pow2" : "");
  }

  static StridedTensor codes_of(const StridedScaledTensor& tensor) {
    return {tensor.data, tensor.recipe.dtype, tensor.shape, tensor.strides};
  }

  static StridedTensor scales_of(const StridedScaledTensor& tensor, Lengths shape) {
    return {tensor.scale, scale_dtype(tensor.recipe.scaling), shape, tensor.scale_strides};
  }

  void copy_all(const StridedScaledTensor& item, CopyList& copies) const {
    codes_.require_apart(scales_->copy_all(scales_of(item, scales_->shape()), copies));
  }

  /// Handles scale groups that span the dimension. Scales are told apart by address, since
  /// comparing their values would mean waiting for the GPU.
  void copy_shared_scales(const StridedScaledTensor& item, CopyList& copies) {
    if (is_empty(item) && item.scale == nullptr) return;
    if (direction_ == Direction::split) return copy_all(item, copies);
    if (!scale_owner_ || is_empty(*scale_owner_)) scale_owner_ = item;
    FP8COMM_REQUIRE(
        is_empty(item) || (item.scale == scale_owner_->scale &&
                           std::ranges::equal(item.scale_strides, scale_owner_->scale_strides)),
        "it has scales of its own, but a group of {} scaling spans all of dimension {}; use {}, "
        "give every input the same scale tensor, or dequantize first",
        name(recipe_.scaling), dim_,
        dim_ + 1 < item.shape.size() ? "row, block or mx scaling"
                                     : "block scaling with lengths that are multiples of 128");
  }

  Recipe recipe_;
  Direction direction_;
  Whole codes_;
  std::size_t dim_;
  std::int64_t group_ = 1;       ///< The length of a scale group along the dimension.
  std::optional<Whole> scales_;  ///< An empty tensor need not have any.
  std::optional<StridedScaledTensor> scale_owner_;  ///< The input whose scales all share.
};

StridedTensor borrow(const Tensor& tensor) { return {tensor.data, tensor.dtype, tensor.shape}; }

StridedScaledTensor borrow(const ScaledTensor& tensor) {
  return {tensor.data, tensor.scale, tensor.shape, tensor.recipe};
}

template <class Input>
Shape joined_shape(std::span<const Input> inputs, int dim) {
  TensorChecker checker("concat", Stream::host());
  Shape shape;
  std::size_t axis = 0;
  checker.check_one([&] {
    FP8COMM_REQUIRE(!inputs.empty(), "there are no inputs; it takes at least one");
    axis = resolve(dim, inputs[0].shape);
    shape.assign(inputs[0].shape.begin(), inputs[0].shape.end());
    shape[axis] = 0;
  });
  checker.check_items(inputs.size(), [&](std::size_t i) {
    const std::int64_t length = require_fit(inputs[i].shape, inputs[0].shape, axis);
    FP8COMM_REQUIRE(!__builtin_add_overflow(shape[axis], length, &shape[axis]),
                    "the lengths in dimension {} add up to more than 2^63", axis);
  });
  checker.check_one([&] { numel(shape); });
  return shape;
}

template <class View>
void require_on_device(TensorChecker& checker, const View& input) {
  if (std::ranges::count(input.shape, 0) > 0) return;
  checker.require_on_device(input.data, "the input");
  if constexpr (requires { input.scale; }) checker.require_on_device(input.scale, "its scale");
}

/// `item(i)` gives a view of an item. Only outputs are added to the checker, which knows no
/// strides, and would have to sort a long list of inputs.
template <class Plan, class View, class Item>
void run(TensorChecker& checker, Direction direction, const View& whole, int dim, std::size_t count,
         Item item, Stream stream) {
  CopyList copies;
  copies.copies.reserve(std::min(count, detail::limits::kItems));
  std::optional<Plan> plan;
  checker.check_one([&] {
    plan.emplace(whole, dim, direction);
    if (direction == Direction::split) require_on_device(checker, whole);
  });
  checker.check_items(count, [&](std::size_t i) {
    const auto& view = item(i);
    plan->add(view, copies);
    if (direction == Direction::concat) require_on_device(checker, view);
  });
  checker.check_one([&] { plan->finish(copies); });
  const detail::gpu::DeviceGuard guard(stream);
  detail::run_copies(copies, stream);
}

template <class Plan, class Input, class Output>
void run_concat(std::span<const Input> inputs, int dim, const Output& output, Stream stream) {
  TensorChecker checker("concat", stream);
  checker.check_one([&] { checker.add(output, TensorChecker::kWrite, "output"); });
  const auto item = [&](std::size_t i) -> const Input& { return inputs[i]; };
  run<Plan>(checker, Direction::concat, borrow(output), dim, inputs.size(), item, stream);
}

template <class Plan, class Input, class Output>
void run_split(const Input& input, int dim, std::span<const Output> outputs, Stream stream) {
  TensorChecker checker("split", stream);
  const auto item = [&](std::size_t i) {
    checker.add(outputs[i], TensorChecker::kWrite, "output");
    return borrow(outputs[i]);
  };
  run<Plan>(checker, Direction::split, input, dim, outputs.size(), item, stream);
}

}  // namespace

Shape concat_shape(std::span<const StridedTensor> inputs, int dim) {
  return joined_shape(inputs, dim);
}

Shape concat_shape(std::span<const StridedScaledTensor> inputs, int dim) {
  return joined_shape(inputs, dim);
}

void concat(std::span<const StridedTensor> inputs, int dim, const Tensor& output, Stream stream) {
  run_concat<PlainPlan>(inputs, dim, output, stream);
}

void concat(std::span<const StridedScaledTensor> inputs, int dim, const ScaledTensor& output,
            Stream stream) {
  run_concat<ScaledPlan>(inputs, dim, output, stream);
}

void split(const StridedTensor& input, int dim, std::span<const Tensor> outputs, Stream stream) {
  run_split<PlainPlan>(input, dim, outputs, stream);
}

void split(const StridedScaledTensor& input, int dim, std::span<const ScaledTensor> outputs,
           Stream stream) {
  run_split<ScaledPlan>(input, dim, outputs, stream);
}

}  // namespace fp8comm
