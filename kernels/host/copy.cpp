#include <algorithm>
#include <cstring>

#include "kernels/host/kernels.hpp"

namespace fp8comm::detail::host {
namespace {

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

/// It goes in bands, so that the source's cache lines stay until all of their bytes have been used.
template <class Granule>
void transpose(CopyAxis across, CopyAxis down, const std::byte* from, std::byte* to) {
  constexpr std::int64_t kBand = 64;
  for (std::int64_t first = 0; first < across.length; first += kBand) {
    const std::int64_t end = std::min(first + kBand, across.length);
    for (std::int64_t row = 0; row < down.length; ++row) {
      for (std::int64_t i = first; i < end; ++i) {
        std::memcpy(to + row * down.to + i * sizeof(Granule),
                    from + row * sizeof(Granule) + i * across.from, sizeof(Granule));
      }
    }
  }
}

void run_copy(const Copy& copy, std::span<const CopyAxis> axes) {
  const std::int64_t run = copy.run;
  if (copy.method == CopyMethod::runs || run != copy.granule) {
    return each_step(axes, copy.from, copy.to,
                     [=](const std::byte* from, std::byte* to) { std::memcpy(to, from, run); });
  }
  visit_granule(copy.granule, [&]<class Granule>(Granule) {
    if (copy.method == CopyMethod::transposed) {
      each_step(axes.subspan(2), copy.from, copy.to, [&](const std::byte* from, std::byte* to) {
        transpose<Granule>(axes[0], axes[1], from, to);
      });
    } else {
      each_step(axes, copy.from, copy.to, [](const std::byte* from, std::byte* to) {
        std::memcpy(to, from, sizeof(Granule));
      });
    }
  });
}

}  // namespace

void run_copies(const CopyList& list) {
  for (const Copy& copy : list.copies)
    run_copy(copy, std::span(list.axes).subspan(copy.first_axis, copy.axis_count));
}

}  // namespace fp8comm::detail::host
