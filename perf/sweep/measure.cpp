#include "perf/sweep/measure.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <vector>

#include "fp8comm/error.hpp"

namespace fp8comm::perf {
namespace {

/// The timed calls are split into this many batches a side, and the sides take turns to go first,
/// so that a drift in the machine's speed falls on both alike.
constexpr int kBatches = 4;

enum class Side : std::uint8_t { fp8, baseline, all_to_all };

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
    row.count =
        flags_.collective->count == Collective::kWhole ? numel(point_.whole()) : point_.count();
    const Stats before = stats();
    first_calls(row);
    row.out_of_place = compare(Placement::out_of_place);
    if (flags_.checks > 0) row.error = relative(trial_.error());
    if (trial_.runs_in_place() && !flags_.skip_in_place)
      row.in_place = compare(Placement::in_place);
    if (site_.environment().peer_memory) row.by_peer_memory = peer_use_since(before);
    return row;
  }

 private:
  [[nodiscard]] Stats stats() const { return site_.fabric().communicator().stats(); }

  [[nodiscard]] PeerUse peer_use_since(const Stats& before) const {
    const Stats after = stats();
    const std::uint64_t all = job_.sum(after.collectives - before.collectives);
    const std::uint64_t by_peers = job_.sum(after.peer_collectives - before.peer_collectives);
    if (by_peers == 0) return PeerUse::none;
    return by_peers == all ? PeerUse::all : PeerUse::some;
  }

  /// Microseconds a call, on the slowest rank.
  double run(Side side, Placement placement, int calls) {
    site_.memory().synchronize();
    job_.barrier();
    const auto start = std::chrono::steady_clock::now();
    Work last;
    for (int call = 0; call < calls; ++call) {
      if (side == Side::fp8) {
        last = trial_.run(placement);
      } else if (side == Side::baseline) {
        trial_.run_baseline(placement);
      } else {
        trial_.exchange()->run();
      }
    }
    site_.memory().synchronize();
    const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
    // Both sides stop the clock alike. This only brings a failure to light.
    last.wait();
    return job_.max(took.count()) / calls;
  }

  /// These open connections and allocate, so they are never timed.
  void first_calls(Row& row) {
    constexpr Placement kPlacement = Placement::out_of_place;
    trial_.reset(kPlacement);
    run(Side::baseline, kPlacement, 1);
    if (flags_.checks > 0) {
      require_right("the baseline", trial_.wrong_in_baseline());
      row.baseline_error = relative(trial_.error_in_baseline());
    }
    if (const Exchange* exchange = trial_.exchange()) {
      run(Side::all_to_all, kPlacement, 1);
      if (flags_.checks > 0) require_right("the bare all-to-all", exchange->wrong());
    }
    const Stats before = stats();
    run(Side::fp8, kPlacement, 1);
    const Stats after = stats();
    row.traffic = total(
        {after.wire_bytes - before.wire_bytes, after.internode_bytes - before.internode_bytes});
    row.baseline_traffic = total(trial_.baseline_traffic());
  }

  void require_right(std::string_view who, std::uint64_t wrong_here) const {
    if (const std::uint64_t wrong = job_.sum(wrong_here)) {
      throw CommunicationError(fmt::format("{} delivered {} wrong element(s)", who, wrong));
    }
  }

  [[nodiscard]] Traffic total(const Traffic& own) const {
    return {job_.sum(own.bytes), job_.sum(own.internode)};
  }

  Comparison compare(Placement placement) {
    const bool exchanges = trial_.exchange() != nullptr && placement == Placement::out_of_place;
    std::vector<Side> sides = {Side::baseline, Side::fp8};
    if (exchanges) sides.push_back(Side::all_to_all);
    trial_.reset(placement);
    if (flags_.warmups > 0) {
      for (const Side side : sides) run(side, placement, flags_.warmups);
    }
    std::array<std::vector<double>, 3> times;
    const int batches = std::min(kBatches, flags_.iterations);
    for (int batch = 0; batch < batches; ++batch) {
      const int calls = flags_.iterations / batches + (batch < flags_.iterations % batches ? 1 : 0);
      for (const Side side : sides) {
        // Sums of sums would soon overflow.
        if (placement == Placement::in_place) trial_.reset(placement);
        times[static_cast<int>(side)].push_back(run(side, placement, calls));
      }
      std::ranges::reverse(sides);
    }
    const auto speed_of = [&](Side side) { return speed(median(times[static_cast<int>(side)])); };
    return {speed_of(Side::fp8), speed_of(Side::baseline),
            exchanges ? std::optional(speed_of(Side::all_to_all)) : std::nullopt, check(placement),
            site_.environment().incomparable.empty()};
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

  [[nodiscard]] std::optional<double> relative(const std::optional<Squares>& squares) const {
    if (!squares) return std::nullopt;
    const double error = job_.sum(squares->error);
    const double exact = job_.sum(squares->exact);
    if (exact == 0) return std::nullopt;
    return std::sqrt(error / exact);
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
