#include "src/communicator/signature.hpp"

#include <algorithm>
#include <numeric>

#include "src/runtime/arguments.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail {
namespace {

constexpr auto kTopicNames = std::to_array<std::string_view>(
    {"the library's version", "the operation", "op", "root", "the options", "the count of tensors",
     "the shape", "dim", "the form", "the recipe's scaling", "the dtype", "the recipe's pow2",
     "the boundaries that sizes gives",
     "the count of chunks (give sizes on all ranks, or on none)"});

/// A topic on the wire. Its size and the version's place must never change, so that ranks of
/// different versions can still tell that they are.
struct Entry {
  std::uint64_t hash = 0;
  std::array<char, 120> text{};
};
using Entries = std::array<Entry, 32>;

Entry entry_of(const std::string& text) {
  Entry entry{hash_of_text(text)};
  const std::size_t room = entry.text.size() - 1;
  (text.size() <= room ? text : text.substr(0, room - 3) + "...").copy(entry.text.data(), room);
  return entry;
}

}  // namespace

Signature::Signature(const CallSpec& spec, std::size_t chunks, const Options& options, int ranks)
    : pairs_(2 * ranks) {
  static_assert(kTopicNames.size() == kTopics);
  texts_[kVersion] = FP8COMM_VERSION;
  texts_[kOperation] = spec.operation;
  if (spec.op) texts_[kOp] = name(*spec.op);
  if (spec.root) texts_[kRoot] = std::to_string(*spec.root);
  texts_[kOptions] = fmt::format("chunk_bytes {}", *options.chunk_bytes);
  if (options.ranks_per_node)
    append(kOptions, fmt::format("ranks_per_node {}", *options.ranks_per_node));
  texts_[kItems] = std::to_string(spec.items.size());
  texts_[kChunks] = std::to_string(chunks);
  for (std::size_t i = 0; i < spec.items.size(); ++i) {
    constexpr std::array kForms = {"plain bytes", "quantized", "already scaled"};
    const TensorSpec& item = spec.items[i];
    append(kShape, describe(item.shape));
    append(kDim, std::to_string(item.dim));
    append(kForm, kForms[static_cast<int>(item.source)]);
    append(kScaling, name(item.recipe.scaling));
    append(kDtype, name(item.dtype));
    append(kPow2, item.recipe.pow2 ? "true" : "false");
    if (spec.received.empty()) {
      append(kBounds, describe(item.bounds));
    } else {
      add_pairs(item.byte_offsets(1), spec.received[i].byte_offsets(1));
    }
  }
}

void Signature::append(Topic topic, std::string_view text) {
  if (!texts_[topic].empty()) texts_[topic] += ", ";
  texts_[topic] += text;
}

void Signature::add_pairs(std::span<const std::size_t> sent,
                          std::span<const std::size_t> received) {
  const std::size_t ranks = pairs_.size() / 2;
  for (std::size_t i = 0; i < pairs_.size(); ++i) {
    const std::span<const std::size_t> offsets = i < ranks ? sent : received;
    const std::size_t elements = offsets[i % ranks + 1] - offsets[i % ranks];
    pairs_[i] = {pairs_[i].elements + elements, hash_of(pairs_[i].hash, elements)};
  }
}

void Signature::compare(Transport& transport, const Call& call) const {
  const int ranks = transport.size();
  Entries own{};
  std::ranges::transform(texts_, own.begin(), entry_of);
  const std::vector<Entries> all = share(transport, call, own);
  for (int topic = 0; topic < kTopics; ++topic) {
    for (int rank = 1; rank < ranks; ++rank) {
      if (all[rank][topic].hash == all[0][topic].hash) continue;
      throw Mismatch(fmt::format("{}: rank 0 and rank {} differ in {}: {} against {}",
                                 describe(call), rank, kTopicNames[topic],
                                 all[0][topic].text.data(), all[rank][topic].text.data()));
    }
  }

  if (pairs_[0].hash == 0) return;  // The operation, and so all ranks, have no pairs.
  // All pairs cancel out if they agree. Only naming one takes memory for every two ranks.
  const int rank = transport.rank();
  std::uint64_t balance = 0;
  for (int peer = 0; peer < ranks; ++peer)
    balance +=
        hash_of(rank, peer, pairs_[peer].hash) - hash_of(peer, rank, pairs_[ranks + peer].hash);
  const std::vector<std::uint64_t> balances = share(transport, call, balance);
  if (std::reduce(balances.begin(), balances.end()) == 0) return;
  std::vector<Pair> pairs(ranks * pairs_.size());
  share(transport, call, std::as_bytes(std::span(pairs_)),
        std::as_writable_bytes(std::span(pairs)));
  for (int from = 0; from < ranks; ++from) {
    for (int to = 0; to < ranks; ++to) {
      const Pair& sent = pairs[from * pairs_.size() + to];
      const Pair& expected = pairs[to * pairs_.size() + ranks + from];
      if (sent.hash == expected.hash) continue;
      throw Mismatch(
          fmt::format("{}: rank {} and rank {} differ in sizes: the first sends {} elements, and "
                      "the second expects {}{}",
                      describe(call), from, to, sent.elements, expected.elements,
                      sent.elements == expected.elements ? " in other tensors" : ""));
    }
  }
}

}  // namespace fp8comm::detail
