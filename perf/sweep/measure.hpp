#pragma once

#include "perf/sweep/collective.hpp"
#include "perf/sweep/results.hpp"

namespace fp8comm::perf {

/// Collective. Times and checks a trial and its baseline. Every rank gets the same row.
Row measure(const Site& site, const Flags& flags, const Point& point, Trial& trial);

}  // namespace fp8comm::perf
