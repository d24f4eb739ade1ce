#include "kernels/copy.hpp"

#include <algorithm>
#include <cstring>

#include "kernels/kernels.hpp"
#if FP8COMM_HAS_CUDA
#include "kernels/cuda/copy.hpp"
#endif

namespace fp8comm::detail {
namespace {

/// With fewer units than this in a row, it is faster to move them one by one.
constexpr std::int64_t kFewestUnits = 16;

void choose_method(Copy& copy, std::span<CopyAxis> axes) {
  std::uint64_t steps = reinterpret_cast<std::uintptr_t>(copy.from) |
                        reinterpret_cast<std::uintptr_t>(copy.to) | copy.run | sizeof(WidestUnit);
  for (const CopyAxis& axis : axes) steps |= axis.from | axis.to;
  copy.unit = steps & -steps;
  copy.method = copy.run >= kFewestUnits * copy.unit ? CopyMethod::runs : CopyMethod::units;
  if (copy.method == CopyMethod::runs || copy.run != copy.unit || axes[0].to != copy.run) return;

  const auto dense = std::find_if(axes.begin() + 1, axes.end(), [&](const CopyAxis& axis) {
    return axis.from == copy.run && axis.length >= kFewestUnits;
  });
  if (dense == axes.end()) return;
  std::swap(axes[1], *dense);
  copy.method = CopyMethod::transposed;
}

template <class Visit>
void each_step(std::span<const CopyAxis> axes, const std::byte* from, std::byte* to, Visit visit) {
  if (axes.empty()) return visit(from, to);
  const CopyAxis axis = axes.back();
  for (std::int64_t i = 0; i < axis.length; ++i, from += axis.from, to += axis.to) {
    if (axes.size() == 1) {
      visit(from, to);
    } else {
      each_step(axes.first(axes.size() - 1), from, to, visit);
    }
  }
}

/// In bands, whose source lines stay in cache until all of their bytes have been used.
template <class Unit>
void transpose(CopyAxis across, CopyAxis down, const std::byte* from, std::byte* to) {
  constexpr std::int64_t kBand = 64;
  for (std::int64_t first = 0; first < across.length; first += kBand) {
    const std::int64_t end = std::min(first + kBand, across.length);
    for (std::int64_t row = 0; row < down.length; ++row) {
      for (std::int64_t i = first; i < end; ++i) {
        std::memcpy(to + row * down.to + i * sizeof(Unit),
                    from + row * sizeof(Unit) + i * across.from, sizeof(Unit));
      }
    }
  }
}

void copy_on_host(const Copy& copy, std::span<const CopyAxis> axes) {
  const std::int64_t run = copy.run;
  if (copy.method == CopyMethod::runs || run != copy.unit) {
    return each_step(axes, copy.from, copy.to,
                     [=](const std::byte* from, std::byte* to) { std::memcpy(to, from, run); });
  }
  visit_unit(copy.unit, [&]<class Unit>(Unit) {
    if (copy.method == CopyMethod::transposed) {
      each_step(axes.subspan(2), copy.from, copy.to, [&](const std::byte* from, std::byte* to) {
        transpose<Unit>(axes[0], axes[1], from, to);
      });
    } else {
      each_step(axes, copy.from, copy.to,
                [](const std::byte* from, std::byte* to) { std::memcpy(to, from, sizeof(Unit)); });
    }
  });
}

}  // namespace

void CopyList::add(const Side& from, const Side& to, std::span<const std::int64_t> shape,
                   std::int64_t width) {
  const std::size_t first = axes_.size();
  std::int64_t run = width;
  std::int64_t dense = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] == 1) continue;
    const auto step = [&](const Side& side) {
      return width * (side.strides.empty() ? dense : side.strides[dim]);
    };
    const CopyAxis axis{shape[dim], step(from), step(to)};
    dense *= axis.length;
    CopyAxis* const inner = axes_.size() == first ? nullptr : &axes_.back();
    if (inner == nullptr && axis.from == run && axis.to == run) {
      run *= axis.length;
    } else if (inner != nullptr && axis.from == inner->from * inner->length &&
               axis.to == inner->to * inner->length) {
      inner->length *= axis.length;
    } else {
      axes_.push_back(axis);
    }
  }
  Copy& copy = copies_.emplace_back();
  copy.from = static_cast<const std::byte*>(from.data);
  copy.to = mutable_bytes(to.data);
  copy.run = run;
  if (axes_.size() == first) return;
  copy.first_axis = first;
  copy.axis_count = axes_.size() - first;
  choose_method(copy, std::span(axes_).subspan(first));
}

void CopyList::run([[maybe_unused]] Stream stream) {
  if (copies_.empty()) return;
#if FP8COMM_HAS_CUDA
  if (stream.is_cuda()) return cuda::launch_copies(copies_, axes_, stream);
#endif
  for (const Copy& copy : copies_) {
    copy_on_host(copy, std::span(axes_).subspan(copy.first_axis, copy.axis_count));
  }
}

}  // namespace fp8comm::detail
