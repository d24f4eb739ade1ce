#pragma once

#include <functional>

#include "fp8comm/communicator.hpp"

namespace fp8comm::plugin {

Stats& operator+=(Stats& total, const Stats& part);

/// Adds some counters to the totals of this process. Their last values stay in the totals after it
/// is destroyed.
/// Declare it after the members that `read` uses.
class StatsSource {
 public:
  explicit StatsSource(std::function<Stats()> read);
  StatsSource(const StatsSource&) = delete;
  StatsSource& operator=(const StatsSource&) = delete;
  ~StatsSource();

  /// The sum of all sources, live and destroyed.
  static Stats totals();

 private:
  std::function<Stats()> read_;
};

}  // namespace fp8comm::plugin
