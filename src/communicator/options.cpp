#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

#include "kernels/host/span_ops.hpp"
#include "src/communicator/make_communicator.hpp"
#include "src/runtime/parse_size.hpp"
#include "src/runtime/require.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm::detail {
namespace {

std::size_t resolve_chunk_bytes(std::optional<std::size_t> given) {
  constexpr std::size_t kSmallest = 4096;
  constexpr std::size_t kLargest = std::size_t{1} << 50;
  const char* source = given ? "Options::chunk_bytes" : "FP8COMM_CHUNK_BYTES";
  if (!given) {
    const char* text = std::getenv(source);
    given = text != nullptr ? parse_size(text, source) : std::size_t{256} << 20;
  }
  FP8COMM_REQUIRE(*given >= kSmallest, "{} is {}; it takes at least {} bytes", source, *given,
                  kSmallest);
  return std::min(*given, kLargest);
}

std::optional<int> resolve_ranks_per_node(std::optional<int> given) {
  FP8COMM_REQUIRE(given.value_or(1) > 0, "Options::ranks_per_node is {}; it takes 1 or more",
                  *given);
  const char* variable = std::getenv("FP8COMM_RANKS_PER_NODE");
  if (given || variable == nullptr) return given;
  const std::string_view text = variable;
  int count = 0;
  const bool whole = std::from_chars(text.begin(), text.end(), count).ptr == text.end();
  FP8COMM_REQUIRE(whole && count > 0,
                  "FP8COMM_RANKS_PER_NODE is '{}'; it takes a whole number from 1", text);
  return count;
}

bool resolve_switch(std::optional<bool> given, const char* variable,
                    std::array<std::string_view, 2> off_and_on = {"0", "1"}) {
  const char* text = std::getenv(variable);
  return given ? *given : text != nullptr && parse_choice(text, off_and_on, variable) == 1;
}

}  // namespace

Options resolve(Options options) {
  // Steady clocks count nanoseconds in 64 bits, so a much longer timeout would wrap.
  constexpr std::chrono::milliseconds kCentury = std::chrono::years(100);
  FP8COMM_REQUIRE(options.timeout.count() > 0, "Options::timeout is {} ms; it must be positive",
                  options.timeout.count());
  options.timeout = std::min(options.timeout, kCentury);
  options.chunk_bytes = resolve_chunk_bytes(options.chunk_bytes);
  options.ranks_per_node = resolve_ranks_per_node(options.ranks_per_node);
  options.check = resolve_switch(options.check, "FP8COMM_CHECK");
  options.deterministic = resolve_switch(options.deterministic, "FP8COMM_DETERMINISTIC");
  options.peer_memory =
      resolve_switch(options.peer_memory, "FP8COMM_TRANSPORT", {"default", "peer"});
  if (!options.allocator) options.allocator = default_allocator();
  host::span_ops_for(Element::f32);  // A misspelt FP8COMM_HOST_ISA must not wait for a collective.
  return options;
}

}  // namespace fp8comm::detail
