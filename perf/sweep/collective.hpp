#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "fp8comm/tensor.hpp"
#include "fp8comm/work.hpp"
#include "perf/sweep/data.hpp"
#include "perf/sweep/flags.hpp"
#include "perf/sweep/site.hpp"

namespace fp8comm::perf {

enum class Placement : std::uint8_t { out_of_place, in_place };

/// One line of the sweep: a matrix of which every rank has as many rows.
struct Point {
  DType dtype = DType::bf16;
  int ranks = 1;
  std::int64_t rows = 0;  ///< Of one rank.
  std::int64_t columns = 0;

  /// Rounds `bytes` down to whole rows, but to no less than one element a rank.
  static Point nearest(std::size_t bytes, DType dtype, int ranks, std::int64_t columns);

  [[nodiscard]] Shape part() const { return {rows, columns}; }
  [[nodiscard]] Shape whole() const { return {rows * ranks, columns}; }
  [[nodiscard]] std::int64_t count() const { return rows * columns; }
  [[nodiscard]] std::size_t part_bytes() const { return count() * size_of(dtype); }
  [[nodiscard]] std::size_t bytes() const { return part_bytes() * ranks; }
};

/// One rank's tensors for one collective at one point, and the right answers.
class Trial {
 public:
  virtual ~Trial() = default;

  [[nodiscard]] virtual bool runs_in_place() const = 0;

  /// Poisons the outputs and restores the inputs.
  virtual void reset(Placement placement) = 0;

  // These are collective, and are ordered on the site's stream.
  virtual Work run(Placement placement) = 0;
  virtual void run_baseline(Placement placement) = 0;

  // These judge the last run, and need Flags::checks to be above zero.
  [[nodiscard]] virtual std::uint64_t wrong() const = 0;
  [[nodiscard]] virtual std::uint64_t wrong_in_baseline() const = 0;
  /// This rank's share of the error against the unquantized result, if the call had such a one.
  [[nodiscard]] virtual std::optional<Squares> error() const = 0;

  /// What the baseline sends from this rank, counted as Stats counts.
  [[nodiscard]] virtual std::size_t baseline_wire_bytes() const = 0;
};

struct Collective {
  std::string_view name;
  /// busbw over algbw.
  double (*bus_factor)(int ranks);
  /// An upper bound, with the library's workspace.
  Footprint (*footprint)(const Flags& flags, const Point& point);
  /// Does not communicate.
  std::unique_ptr<Trial> (*prepare)(const Site& site, const Flags& flags, const Point& point);
};

std::span<const Collective> collectives();

Collective all_gather_collective();

}  // namespace fp8comm::perf
