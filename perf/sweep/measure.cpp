#include "perf/sweep/measure.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <vector>

#include "fp8comm/error.hpp"

namespace fp8comm::perf {
namespace {

/// The timed calls are split into this many batches a side, and the sides take turns to go first,
/// so that a drift in the machine's speed falls on both alike.
constexpr int kBatches = 4;

enum class Side : std::uint8_t { fp8, baseline };

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

class Meter {
 public:
  Meter(const Site& site, const Flags& flags, const Point& point, Trial& trial)
      : site_(site), job_(site.job()), flags_(flags), point_(point), trial_(trial) {}

  Row row() {
    Row row{.point = point_};
    row.wire_bytes = first_calls();
    row.baseline_wire_bytes = job_.sum(std::uint64_t{trial_.baseline_wire_bytes()});
    row.out_of_place = compare(Placement::out_of_place);
    if (flags_.checks > 0) row.error = error();
    if (trial_.runs_in_place()) row.in_place = compare(Placement::in_place);
    return row;
  }

 private:
  /// Microseconds a call, on the slowest rank.
  double run(Side side, Placement placement, int calls) {
    site_.memory().synchronize();
    job_.barrier();
    const auto start = std::chrono::steady_clock::now();
    Work last;
    for (int call = 0; call < calls; ++call) {
      if (side == Side::fp8) {
        last = trial_.run(placement);
      } else {
        trial_.run_baseline(placement);
      }
    }
    site_.memory().synchronize();
    const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    // Both sides stop the clock alike. This only brings a failure to light.
    last.wait();
    return job_.max(took.count()) / calls;
  }

  /// These open connections and allocate, so they are never timed. Returns FP8's wire bytes.
  std::uint64_t first_calls() {
    constexpr Placement kPlacement = Placement::out_of_place;
    trial_.reset(kPlacement);
    run(Side::baseline, kPlacement, 1);
    if (flags_.checks > 0) {
      if (const std::uint64_t wrong = job_.sum(trial_.wrong_in_baseline())) {
        throw CommunicationError(fmt::format("the baseline delivered {} wrong element(s)", wrong));
      }
    }
    const Communicator& communicator = site_.fabric().communicator();
    const std::uint64_t before = communicator.stats().wire_bytes;
    run(Side::fp8, kPlacement, 1);
    return job_.sum(communicator.stats().wire_bytes - before);
  }

  Comparison compare(Placement placement) {
    trial_.reset(placement);
    if (flags_.warmups > 0) {
      run(Side::baseline, placement, flags_.warmups);
      run(Side::fp8, placement, flags_.warmups);
    }
    std::vector<double> fp8;
    std::vector<double> baseline;
    const int batches = std::min(kBatches, flags_.iterations);
    for (int batch = 0; batch < batches; ++batch) {
      const int calls = flags_.iterations / batches + (batch < flags_.iterations % batches ? 1 : 0);
      if (batch % 2 == 0) baseline.push_back(run(Side::baseline, placement, calls));
      fp8.push_back(run(Side::fp8, placement, calls));
      if (batch % 2 == 1) baseline.push_back(run(Side::baseline, placement, calls));
    }
    return {speed(median(fp8)), speed(median(baseline)), check(placement)};
  }

  [[nodiscard]] Speed speed(double microseconds) const {
    const double algbw = point_.bytes() / microseconds / 1e3;
    return {microseconds, algbw, algbw * flags_.collective->bus_factor(point_.ranks)};
  }

  /// Stops at the first call that goes wrong.
  std::optional<std::uint64_t> check(Placement placement) {
    std::optional<std::uint64_t> wrong;
    for (int call = 0; call < flags_.checks && wrong.value_or(0) == 0; ++call) {
      trial_.reset(placement);
      run(Side::fp8, placement, 1);
      wrong = job_.sum(trial_.wrong());
    }
    return wrong;
  }

  std::optional<double> error() {
    const auto squares = trial_.error();
    if (!squares) return std::nullopt;
    const double error = job_.sum(squares->error);
    return std::sqrt(error / job_.sum(squares->exact));
  }

  const Site& site_;
  const Job& job_;
  const Flags& flags_;
  const Point& point_;
  Trial& trial_;
};

}  // namespace

Row measure(const Site& site, const Flags& flags, const Point& point, Trial& trial) {
  return Meter(site, flags, point, trial).row();
}

}  // namespace fp8comm::perf
