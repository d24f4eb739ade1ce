#include "src/transport/transport.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "src/runtime/hash.hpp"

namespace fp8comm::detail {

std::string describe(const Call& call) {
  if (call.sequence == 0) return std::string(call.operation);
  return fmt::format("{} #{}", call.operation, call.sequence);
}

Timeout timed_out(const Call& call, std::chrono::milliseconds waited) {
  return Timeout(fmt::format(
      "{} timed out after {} ms: another rank is stalled, has died, or did not make this call",
      describe(call), waited.count()));
}

std::vector<std::size_t> even_offsets(int size, std::size_t bytes_per_rank) {
  std::vector<std::size_t> offsets(size + 1);
  for (int rank = 0; rank <= size; ++rank) offsets[rank] = rank * bytes_per_rank;
  return offsets;
}

std::uint64_t node_id() {
  // Containers of one machine differ in name, but share its kernel's boot id.
  std::string identity;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> identity;
  if (identity.empty()) {
    std::array<char, 256> name{};
    gethostname(name.data(), name.size() - 1);
    identity = name.data();
  }
  Hash hash;
  for (const char c : identity) hash.add(c);
  return hash.value();
}

}  // namespace fp8comm::detail
