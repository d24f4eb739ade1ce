#include "src/transport/call.hpp"

#include <fmt/format.h>

#include <typeinfo>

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

std::exception_ptr after_waiting(std::chrono::milliseconds waited) {
  try {
    throw;
  } catch (const std::exception& error) {
    if (typeid(error) != typeid(CommunicationError)) return std::current_exception();
    return std::make_exception_ptr(
        CommunicationError(fmt::format("{} (after {} ms)", error.what(), waited.count())));
  }
}

CommunicationError has_gone(const Call& call, int rank) {
  return CommunicationError(
      fmt::format("{}: rank {} has destroyed its communicator", describe(call), rank));
}

Mismatch wrong_size(const Call& call, int sender, std::size_t sent, int receiver,
                    std::size_t expected) {
  return Mismatch(fmt::format("{}: rank {} sends {} bytes, but rank {} expects {}", describe(call),
                              sender, sent, receiver, expected));
}

std::atomic<bool>& may_have_lost_a_rank() {
  static std::atomic<bool> flag = false;
  return flag;
}

}  // namespace fp8comm::detail
