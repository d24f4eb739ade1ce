#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "perf/sweep/report.hpp"

namespace fp8comm::perf {
namespace {

struct Column {
  std::string_view title;
  std::string_view unit;
  int width;
};

constexpr std::array<Column, 24> kColumns = {{
    {"size", "(B)", 11},
    {"count", "(elements)", 11},
    {"type", "", 8},
    {"redop", "", 5},
    {"root", "", 4},
    {"time", "(us)", 10},
    {"algbw", "(GB/s)", 7},
    {"busbw", "(GB/s)", 7},
    {"#wrong", "", 6},
    {"time", "(us)", 10},
    {"algbw", "(GB/s)", 7},
    {"busbw", "(GB/s)", 7},
    {"#wrong", "", 6},
    {"base", "(us)", 10},
    {"speedup", "", 7},
    {"base", "(us)", 10},
    {"speedup", "", 7},
    {"wire", "(share)", 8},
    {"error", "(L2)", 7},
    {"base-error", "(L2)", 10},
    {"off-node", "(share)", 8},
    {"all-to-all", "(us)", 10},
    {"speedup", "", 7},
    {"peer", "", 4},
}};

using Cells = std::vector<std::string>;

std::string line(char lead, const Cells& cells) {
  std::string text(1, lead);
  for (std::size_t i = 0; i < cells.size(); ++i) {
    text += fmt::format(" {:>{}}", cells[i], kColumns.at(i).width);
  }
  return text + '\n';
}

std::string headings() {
  std::string groups = "#";
  std::size_t next = 0;
  const auto group = [&](std::string_view title, std::size_t columns) {
    int width = 0;
    for (; columns > 0; --columns) width += 1 + kColumns.at(next++).width;
    groups += fmt::format("{:>{}}", title, width);
  };
  group("", 5);
  group("FP8 out-of-place", 4);
  group("FP8 in-place", 4);
  group("out-of-place", 2);
  group("in-place", 2);

  Cells titles;
  Cells units;
  for (const Column& column : kColumns) {
    titles.emplace_back(column.title);
    units.emplace_back(column.unit);
  }
  return groups + '\n' + line('#', titles) + line('#', units);
}

std::string cell(std::optional<double> value, int decimals) {
  return value ? fmt::format("{:.{}f}", *value, decimals) : "N/A";
}

Cells fp8_cells(const std::optional<Comparison>& result) {
  if (!result) return Cells(4, "N/A");
  return {cell(result->fp8.microseconds, 2), cell(result->fp8.algbw, 2), cell(result->fp8.busbw, 2),
          cell(result->wrong, 0)};
}

Cells baseline_cells(const std::optional<Comparison>& result) {
  if (!result) return Cells(2, "N/A");
  return {cell(result->baseline.microseconds, 2), cell(result->speedup(), 2)};
}

Cells all_to_all_cells(const Comparison& result) {
  if (!result.all_to_all) return Cells(2, "N/A");
  return {cell(result.all_to_all->microseconds, 2), cell(result.speedup_over_all_to_all(), 2)};
}

std::string verdict(std::span<const Row> rows, DType dtype) {
  if (const auto from = pays_from(rows, dtype)) {
    return fmt::format("pays from {} bytes ({}) of {}", *from, format_bytes(*from),
                       nccl_name(dtype));
  }
  for (const Row& row : rows) {
    if (row.point.dtype == dtype && row.out_of_place.speedup().value_or(0) > 1) {
      return fmt::format("pays at some sizes of {}, but not at the largest", nccl_name(dtype));
    }
  }
  return fmt::format("never pays at these sizes of {}", nccl_name(dtype));
}

}  // namespace

std::string_view redop(const Flags& flags) {
  return flags.collective->reduces() ? name(flags.op) : "none";
}

int root(const Flags& flags) {
  return flags.collective->root == Collective::kRooted ? flags.root : -1;
}

std::string describe_baseline(const Flags& flags, const Environment& environment) {
  const std::string call =
      flags.fp8_baseline ? "the bare call, on FP8 with no scales" : "the bare call, unquantized";
  return flags.collective->reduces() ? fmt::format("{}: {}", call, environment.bare_reduction)
                                     : call;
}

std::string table_header(const Flags& flags, const Environment& environment) {
  std::string text = fmt::format(
      "# {}, form {}, scaling {}, {}{}{}, rows of up to {}\n"
      "# {} timed, {} warm-up and {} checked call(s) a size\n"
      "# base is {}\n"
      "# Transport: {}{}\n",
      flags.collective->name, name(flags.form), name(flags.recipe.scaling),
      name(flags.recipe.dtype), flags.recipe.pow2 ? ", pow2" : "",
      flags.recipe.stochastic ? ", stochastic" : "", flags.columns, flags.iterations, flags.warmups,
      flags.checks, describe_baseline(flags, environment), name(environment.transport),
      environment.reason.empty() ? "" : ", since " + environment.reason);
  if (environment.peer_memory) {
    text += fmt::format("# FP8 goes by peer memory where the last column says so; all else by {}\n",
                        name(environment.transport));
  }
  if (flags.against_all_to_all) {
    text +=
        fmt::format("# all-to-all is the bare one{}, unquantized and WITHOUT a sum\n",
                    flags.collective->pattern == Pattern::reduce_scatter ? "" : " and a gather");
  }
  if (environment.nodes > 1) text += fmt::format("# Nodes: {}\n", environment.nodes);
  if (!environment.caveat.empty()) text += fmt::format("# {}\n", environment.caveat);
  for (const auto& [part, version] : environment.versions) {
    text += fmt::format("#   {}: {}\n", part, version);
  }
  for (const auto& [variable, value] : environment.variables) {
    text += fmt::format("#   {}={}\n", variable, value);
  }
  int index = 0;
  for (const auto& rank : environment.ranks) {
    text += fmt::format("#   Rank {} on {}: {}\n", index++, rank.host, rank.device);
  }
  return text + "#\n" + headings();
}

std::string table_row(const Flags& flags, const Row& row) {
  Cells cells = {std::to_string(row.point.bytes()), std::to_string(row.count),
                 std::string(nccl_name(row.point.dtype)), std::string(redop(flags)),
                 std::to_string(root(flags))};
  for (const Cells& more : {fp8_cells(row.out_of_place), fp8_cells(row.in_place),
                            baseline_cells(row.out_of_place), baseline_cells(row.in_place),
                            Cells{cell(row.wire_share(), 4), cell(row.error, 4),
                                  cell(row.baseline_error, 4), cell(row.internode_share(), 4)},
                            all_to_all_cells(row.out_of_place)}) {
    cells.insert(cells.end(), more.begin(), more.end());
  }
  cells.emplace_back(row.by_peer_memory ? name(*row.by_peer_memory) : "N/A");
  return line(' ', cells);
}

std::string table_footer(const Flags& flags, const Environment& environment,
                         std::span<const Row> rows) {
  const auto wrong = total_wrong(rows);
  std::string text = fmt::format(
      "# Out of bounds values : {}\n# Avg bus bandwidth    : {:.4g}\n",
      wrong ? fmt::format("{} {}", *wrong, *wrong == 0 ? "OK" : "FAILED") : "not checked",
      average_busbw(rows));
  const auto others = std::ranges::count_if(rows, [](const Row& row) {
    return row.by_peer_memory.value_or(PeerUse::all) != PeerUse::all;
  });
  if (others > 0) {
    text +=
        fmt::format("# {} of {} row(s) did NOT go wholly by peer memory\n", others, rows.size());
  }
  if (!environment.incomparable.empty()) {
    return text + fmt::format("# No speed-up is given: {}\n", environment.incomparable);
  }
  for (const DType dtype : flags.dtypes) text += fmt::format("# FP8 {}\n", verdict(rows, dtype));
  return text;
}

}  // namespace fp8comm::perf
