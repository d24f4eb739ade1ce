#include "perf/emulator/echo.hpp"

#include <algorithm>
#include <stdexcept>

namespace fp8comm::emulator {
namespace {

/// Adds `next` to `run` if it lies a step beyond the last message there.
bool extend(Copies& run, const Copies& next) {
  if (run.bytes != next.bytes) return false;
  if (run.count == 1) {
    run.from_step = next.from - run.from;
    run.to_step = next.to - run.to;
  }
  const bool follows = next.from - run.from == run.count * run.from_step &&
                       next.to - run.to == run.count * run.to_step;
  if (follows) ++run.count;
  return follows;
}

}  // namespace

std::vector<Copies> echo(std::vector<Message> sends, std::vector<Message> receives) {
  std::ranges::stable_sort(sends, {}, &Message::peer);
  std::ranges::stable_sort(receives, {}, &Message::peer);
  const auto are_alike = [](const Message& a, const Message& b) {
    return a.peer == b.peer && a.bytes == b.bytes;
  };
  if (!std::ranges::equal(sends, receives, are_alike)) {
    throw std::invalid_argument(
        "what is sent to a peer and what comes from it differ in size; shards must be even");
  }
  std::vector<Copies> copies;
  for (std::size_t i = 0; i < sends.size(); ++i) {
    const Copies next{sends[i].data, receives[i].data, sends[i].bytes};
    if (next.bytes > 0 && (copies.empty() || !extend(copies.back(), next))) copies.push_back(next);
  }
  if (copies.size() > kMostCopies)
    throw std::invalid_argument("too many messages of one group lie at irregular addresses");
  return copies;
}

}  // namespace fp8comm::emulator
