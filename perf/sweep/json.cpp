#include <nlohmann/json.hpp>

#include "perf/sweep/report.hpp"

namespace fp8comm::perf {
namespace {

/// Raise it when a field goes or changes its meaning, but not for a new field.
constexpr int kFormatVersion = 1;

using Json = nlohmann::ordered_json;

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json describe(const Speed& speed) {
  return {{"time_us", speed.microseconds}, {"algbw", speed.algbw}, {"busbw", speed.busbw}};
}

Json describe(const Comparison& comparison) {
  return {{"fp8", describe(comparison.fp8)},
          {"baseline", describe(comparison.baseline)},
          {"speedup", or_null(comparison.speedup())},
          {"wrong", or_null(comparison.wrong)},
          {"all_to_all", comparison.all_to_all ? describe(*comparison.all_to_all) : Json()},
          {"speedup_over_all_to_all", or_null(comparison.speedup_over_all_to_all())}};
}

Json describe(const Row& row) {
  return {{"size", row.point.bytes()},
          {"count", row.count},
          {"type", nccl_name(row.point.dtype)},
          {"shape", row.point.whole()},
          {"out_of_place", describe(row.out_of_place)},
          {"in_place", row.in_place ? describe(*row.in_place) : Json()},
          {"wire_bytes", row.traffic.bytes},
          {"wire_share", or_null(row.wire_share())},
          {"internode_bytes", row.traffic.internode},
          {"internode_share", or_null(row.internode_share())},
          {"error", or_null(row.error)},
          {"baseline_error", or_null(row.baseline_error)},
          {"by_peer_memory", row.by_peer_memory ? Json(name(*row.by_peer_memory)) : Json()}};
}

Json describe(const Flags& flags, const Environment& environment) {
  return {{"collective", flags.collective->name},
          {"form", name(flags.form)},
          {"scaling", name(flags.recipe.scaling)},
          {"format", name(flags.recipe.dtype)},
          {"pow2", flags.recipe.pow2},
          {"stochastic", flags.recipe.stochastic},
          {"redop", redop(flags)},
          {"root", root(flags)},
          {"baseline", flags.fp8_baseline ? "fp8" : "wide"},
          {"baseline_note", describe_baseline(flags, environment)},
          {"iters", flags.iterations},
          {"warmup_iters", flags.warmups},
          {"check", flags.checks}};
}

Json describe(const Environment& environment) {
  Json ranks = Json::array();
  for (const auto& rank : environment.ranks) {
    ranks.push_back({{"host", rank.host}, {"device", rank.device}});
  }
  return {{"transport", name(environment.transport)},
          {"peer_memory", environment.peer_memory},
          {"incomparable", environment.incomparable},
          {"wire_bound", environment.wire_bound},
          {"caveat", environment.caveat},
          {"ranks", ranks},
          {"nodes", environment.nodes},
          {"versions", environment.versions},
          {"variables", environment.variables}};
}

}  // namespace

std::string to_json(const Flags& flags, const Environment& environment, std::span<const Row> rows) {
  Json results = Json::array();
  for (const Row& row : rows) results.push_back(describe(row));
  Json crossovers = Json::object();
  for (const DType dtype : flags.dtypes) {
    crossovers[std::string(nccl_name(dtype))] = or_null(pays_from(rows, dtype));
  }
  const Json document = {
      {"format_version", kFormatVersion},     {"config", describe(flags, environment)},
      {"environment", describe(environment)}, {"results", results},
      {"wrong", or_null(total_wrong(rows))},  {"pays_from", crossovers}};
  // An environment variable need not be UTF-8.
  return document.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace fp8comm::perf
