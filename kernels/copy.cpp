#include "kernels/copy.hpp"

#include <algorithm>

#include "kernels/piece.hpp"

namespace fp8comm::detail {
namespace {

/// With fewer granules than this in a row, it is faster to move them one by one.
constexpr std::int64_t kFewestGranules = 16;

void choose_method(Copy& copy, std::span<CopyAxis> axes) {
  std::uint64_t steps = reinterpret_cast<std::uintptr_t>(copy.from) |
                        reinterpret_cast<std::uintptr_t>(copy.to) | copy.run |
                        sizeof(WidestGranule);
  for (const CopyAxis& axis : axes) steps |= axis.from | axis.to;
  copy.granule = steps & -steps;
  copy.method =
      copy.run >= kFewestGranules * copy.granule ? CopyMethod::runs : CopyMethod::granules;
  if (copy.method == CopyMethod::runs || copy.run != copy.granule || axes[0].to != copy.run) return;

  const auto dense = std::find_if(axes.begin() + 1, axes.end(), [&](const CopyAxis& axis) {
    return axis.from == copy.run && axis.length >= kFewestGranules;
  });
  if (dense == axes.end()) return;
  std::swap(axes[1], *dense);
  copy.method = CopyMethod::transposed;
}

}  // namespace

void CopyList::add(const Side& from, const Side& to, std::span<const std::int64_t> shape,
                   std::int64_t width) {
  const std::size_t first = axes.size();
  std::int64_t run = width;
  std::int64_t dense = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] == 1) continue;
    const auto step = [&](const Side& side) {
      return width * (side.strides.empty() ? dense : side.strides[dim]);
    };
    const CopyAxis axis{shape[dim], step(from), step(to)};
    dense *= axis.length;
    CopyAxis* const inner = axes.size() == first ? nullptr : &axes.back();
    if (inner == nullptr && axis.from == run && axis.to == run) {
      run *= axis.length;
    } else if (inner != nullptr && axis.from == inner->from * inner->length &&
               axis.to == inner->to * inner->length) {
      inner->length *= axis.length;
    } else {
      axes.push_back(axis);
    }
  }
  Copy& copy = copies.emplace_back();
  copy.from = static_cast<const std::byte*>(from.data);
  copy.to = mutable_bytes(to.data);
  copy.run = run;
  if (axes.size() == first) return;
  copy.first_axis = first;
  copy.axis_count = axes.size() - first;
  choose_method(copy, std::span(axes).subspan(first));
}

}  // namespace fp8comm::detail
