#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>

#include "fp8comm/communicator.hpp"
#include "kernels/piece.hpp"
#include "src/collectives/health.hpp"
#include "src/collectives/levels.hpp"
#include "src/collectives/part.hpp"
#include "src/collectives/peers.hpp"
#include "src/collectives/signature.hpp"
#include "src/runtime/rng.hpp"
#include "src/runtime/workspace.hpp"
#include "src/transport/transport.hpp"

namespace fp8comm {

/// What every collective shares: the life of a call, and transfers that count themselves.
class Communicator::Impl {
 public:
  using Call = detail::Call;
  using Join = detail::Join;
  using Sign = std::function<void(detail::Signature&)>;
  /// Takes the workspace, and runs with the stream's device current.
  using Body = std::function<void(const Call&, std::byte*)>;

  /// The options are resolved. `rng_rank` selects this rank's stream of random numbers; each
  /// subgroup gets a new one.
  Impl(std::unique_ptr<detail::Transport> transport, Options options, std::uint64_t rng_rank);
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl();

  static Impl& of(const Communicator& communicator) { return communicator.impl(); }
  static Communicator wrap(std::unique_ptr<Impl> impl) { return Communicator(std::move(impl)); }

  [[nodiscard]] detail::Transport& transport() const { return *transport_; }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const std::vector<std::uint64_t>& nodes() const { return nodes_; }
  [[nodiscard]] const detail::Levels& levels(bool by_node) const {
    return by_node ? by_node_ : flat_;
  }
  /// What sets this rank's stochastic draws apart.
  [[nodiscard]] std::uint64_t rng_rank() const { return rng_rank_; }
  [[nodiscard]] Stats stats() const;

  /// A collective. All that can be refused is refused first; an error in `body` fails the
  /// communicator.
  Work run(std::string_view operation, Stream stream, std::size_t workspace_bytes, const Sign& sign,
           const Body& body);

  /// The same for a call that only some ranks make, and that therefore has no number.
  Work run_among_peers(std::string_view operation, Stream stream, const Body& body);

  /// Of the call under way: whether an error must leave its buffers allocated.
  [[nodiscard]] bool may_still_write() const {
    return has_transferred_ && transport_->may_still_write();
  }

  [[nodiscard]] detail::Frame frame_for(const Call& call,
                                        const std::optional<detail::Header>& header) const;

  /// Draws one if any item is stochastic, whether or not this rank has anything to quantize.
  [[nodiscard]] static detail::RngKey rng_key_for(const Call& call,
                                                  std::span<const detail::Sharding> items);

  /// Collective the first time, and then it blocks. Null if nobody asked for peer memory, or if
  /// the stream is capturing a graph, which would replay old signals.
  const detail::peer::Connection* connection(std::string_view operation, Stream stream);

  /// The link for a call in whose rounds no rank writes more than `bytes`. Null if that call has to
  /// go through the transport. Nothing compares the sizes of messages, so they need a header.
  detail::peer::Link* link_for(std::string_view operation, Stream stream, std::size_t bytes);

  // As Link's.
  std::byte* begin_round(const Call& call, detail::peer::Link& link, std::size_t bytes) const;
  std::span<std::byte* const> meet(const Call& call, detail::peer::Link& link, std::size_t bytes);

  // As Transport's, but for any count of ranks.
  [[nodiscard]] Join gather_bytes(const Call& call, const std::byte* send, std::byte* receive,
                                  std::size_t bytes_per_rank);
  [[nodiscard]] Join gather_slots(const Call& call, std::byte* buffer,
                                  const detail::GatherLayout& layout);
  [[nodiscard]] Join broadcast_bytes(const Call& call, std::byte* buffer, std::size_t bytes,
                                     int root);
  [[nodiscard]] Join exchange(const Call& call, const std::byte* send,
                              std::span<const std::size_t> send_offsets, std::byte* receive,
                              std::span<const std::size_t> receive_offsets);
  [[nodiscard]] Join transfer(const Call& call, std::span<const detail::PeerBuffer> sends,
                              std::span<const detail::PeerBuffer> receives);
  /// Of magnitudes. As integers they keep their order, and a NaN wins.
  void take_maximum(const Call& call, std::byte* int32s, std::size_t bytes);
  void reduce_natively(const Call& call, std::span<const detail::Reduction> reductions,
                       std::size_t bytes);

  // A group of one rank counts nothing.
  void count_original(std::size_t bytes);
  /// A collective that the caller made unquantized and by other means, so that the totals still
  /// tell what was saved. It has `bytes` for each other rank: the same ones, unless it `scatters`.
  void count_unquantized(std::size_t bytes, bool scatters);
  void count_fallbacks(std::string_view reason, std::size_t tensors);

 private:
  Work run(const Call& call, std::size_t workspace_bytes, const Body& body);

  /// Records an event behind a call, for a link that it has used.
  detail::gpu::Event end_call(Stream stream);

  /// Starts one operation of the transport, which lasts as long as the result. By default its bytes
  /// go to all ranks.
  [[nodiscard]] detail::gpu::ProfilerRange begin_transfer(
      const Call& call, std::size_t bytes, std::optional<std::size_t> internode_bytes = {});
  void count(std::size_t bytes, std::size_t internode_bytes);
  [[nodiscard]] bool is_remote(int peer) const {
    return nodes_[peer] != nodes_[transport_->rank()];
  }

  std::unique_ptr<detail::Transport> transport_;
  Options options_;
  std::shared_ptr<detail::Health> health_;
  std::vector<std::uint64_t> nodes_;
  detail::Levels flat_;
  detail::Levels by_node_;
  bool spans_nodes_;
  detail::Peers peers_;
  std::uint64_t rng_rank_;
  std::uint64_t sequence_ = 0;
  bool has_transferred_ = false;
  mutable std::mutex stats_mutex_;
  Stats stats_;
};

}  // namespace fp8comm
