#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "fp8comm/tensor.hpp"
#include "fp8comm/work.hpp"
#include "perf/sweep/check.hpp"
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

  /// One rank's rows of a buffer that holds the matrix in any type.
  [[nodiscard]] std::span<std::byte> part_of(const Buffer& matrix, int rank) const {
    const std::size_t each = matrix.size() / ranks;
    return matrix.span().subspan(rank * each, each);
  }

  /// For the data that one rank holds for another.
  [[nodiscard]] std::uint64_t seed(int from, int to) const { return from * ranks + to; }
};

/// Bytes sent, counted as Stats counts: a message once, however many ranks receive it.
struct Traffic {
  std::uint64_t bytes = 0;
  std::uint64_t internode = 0;

  void add(std::uint64_t message, bool leaves_node) {
    bytes += message;
    if (leaves_node) internode += message;
  }
};

/// The transfers of a reduction that goes by all-to-all, unquantized and with no sum.
class Exchange {
 public:
  virtual ~Exchange() = default;

  /// Collective, and ordered on the site's stream.
  virtual void run() = 0;
  /// The elements of the last all-to-all that did not arrive intact.
  [[nodiscard]] virtual std::uint64_t wrong() const = 0;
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

  // These are collective too. They judge the last run, and need Flags::checks to be above zero.
  [[nodiscard]] virtual std::uint64_t wrong() const = 0;
  [[nodiscard]] virtual std::uint64_t wrong_in_baseline() const = 0;
  /// This rank's share of the error against the unquantized result, if the call had such a one.
  [[nodiscard]] virtual std::optional<Squares> error() const = 0;
  /// Unset where the baseline rounds nothing.
  [[nodiscard]] virtual std::optional<Squares> error_in_baseline() const { return std::nullopt; }

  /// What the baseline sends from this rank.
  [[nodiscard]] virtual Traffic baseline_traffic() const = 0;

  /// Null without Flags::against_all_to_all.
  [[nodiscard]] virtual Exchange* exchange() { return nullptr; }
};

/// The code that collectives of one kind share.
struct Family {
  /// An upper bound, with the library's workspace.
  Footprint (*footprint)(const Flags& flags, const Point& point);
  /// Does not communicate.
  std::unique_ptr<Trial> (*prepare)(const Site& site, const Flags& flags, const Point& point);
};

extern const Family kAllGathers;
extern const Family kMoves;
extern const Family kReductions;

struct Collective {
  enum Count : std::uint8_t { kPart, kWhole };
  enum Root : std::uint8_t { kNoRoot, kRooted };

  std::string_view name;
  Pattern pattern;
  const Family* family;
  /// The first is the default.
  std::span<const Form> forms;
  // These follow nccl-tests.
  Count count;
  Root root;
  /// busbw over algbw.
  double (*bus_factor)(int ranks);

  [[nodiscard]] bool reduces() const { return family == &kReductions; }
};

std::span<const Collective> collectives();

/// An upper bound on the bytes of the matrix's codes and scales.
double scaled_bytes(const Point& point);

}  // namespace fp8comm::perf
