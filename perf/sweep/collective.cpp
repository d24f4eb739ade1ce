#include "perf/sweep/collective.hpp"

#include <algorithm>
#include <array>

namespace fp8comm::perf {

Point Point::nearest(std::size_t bytes, DType dtype, int ranks, std::int64_t columns) {
  const auto count = std::max<std::int64_t>(bytes / size_of(dtype) / ranks, 1);
  columns = std::min(columns, count);
  return {dtype, ranks, count / columns, columns};
}

std::span<const Collective> collectives() {
  static const std::array table = {all_gather_collective()};
  return table;
}

}  // namespace fp8comm::perf
