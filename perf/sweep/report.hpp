#pragma once

#include <span>
#include <string>

#include "perf/sweep/flags.hpp"
#include "perf/sweep/results.hpp"
#include "perf/sweep/site.hpp"

namespace fp8comm::perf {

// As nccl-tests gives them: "none" and -1 where the collective has no such thing.
std::string_view redop(const Flags& flags);
int root(const Flags& flags);

/// In words.
std::string describe_baseline(const Flags& flags, const Environment& environment);

// The table. Its first 13 columns are those of nccl-tests, and all else is a comment.
std::string table_header(const Flags& flags, const Environment& environment);
std::string table_row(const Flags& flags, const Row& row);
std::string table_footer(const Flags& flags, const Environment& environment,
                         std::span<const Row> rows);

/// docs/sweep.md describes it.
std::string to_json(const Flags& flags, const Environment& environment, std::span<const Row> rows);

}  // namespace fp8comm::perf
