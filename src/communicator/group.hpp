#pragma once

#include <array>
#include <bitset>
#include <functional>
#include <memory>
#include <vector>

#include "fp8comm/communicator.hpp"
#include "src/communicator/call_cache.hpp"
#include "src/communicator/counters.hpp"
#include "src/communicator/health.hpp"
#include "src/communicator/peer_links.hpp"
#include "src/execute/executor.hpp"
#include "src/runtime/multi_stream_buffer.hpp"

namespace fp8comm {

/// A group's state, and the life of a call on it: all that can be refused is refused first, and
/// any error after that fails the group.
class Communicator::Impl {
 public:
  /// Runs with the stream's device current.
  using Body = std::function<void(const detail::Call&)>;

  /// The options are resolved. `rng_rank` selects this rank's stream of random numbers; each
  /// subgroup gets a new one.
  Impl(std::unique_ptr<detail::Transport> transport, Options options, std::uint64_t rng_rank);
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl();

  static Impl& of(const Communicator& communicator) { return communicator.impl(); }
  static Communicator wrap(std::unique_ptr<Impl> impl) { return Communicator(std::move(impl)); }

  [[nodiscard]] int rank() const { return transport_->rank(); }
  [[nodiscard]] int size() const { return transport_->size(); }
  [[nodiscard]] detail::Transport& transport() const { return *transport_; }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const std::vector<std::uint64_t>& nodes() const { return nodes_; }
  [[nodiscard]] std::uint64_t rng_rank() const { return rng_rank_; }
  [[nodiscard]] detail::Counters& counters() { return counters_; }
  [[nodiscard]] detail::CallCache& cache() { return cache_; }

  /// The plan that `call` takes on `stream`. It may connect peer memory: see connection().
  const detail::Plan& plan_for(detail::PreparedCall& call, Stream stream);

  /// Collective, and blocks. Connects now what reductions on that device would at their first use.
  void connect_ahead(Stream stream);

  /// Collective. Runs all of the plan. If the call writes to `held`, and a failed transfer may go
  /// on doing so, that memory is never freed.
  Work execute(detail::PreparedCall& call, detail::Bindings bindings, Stream stream,
               detail::MultiStreamBuffer* held = nullptr);

  /// The same without Plan::finish, for which it leaves `bindings` ready.
  Work start(detail::PreparedCall& call, detail::Bindings& bindings, Stream stream,
             detail::MultiStreamBuffer* held);

  /// A collective that has no tensors, and so no plan.
  Work run(std::string_view operation, Stream stream, const Body& body);

  /// A call that only some ranks make, and that therefore has no number.
  Work run_point_to_point(std::string_view operation, Stream stream, const Body& body);

  /// Must precede each transfer, which it counts.
  void begin_transfer(const detail::Call& call, detail::Link link, const detail::Traffic& traffic);

  /// Collective the first time, and then it blocks. Null if nobody asked for peer memory, or if
  /// the stream is capturing a graph, which would replay old signals.
  const detail::peer::Connection* connection(std::string_view operation, Stream stream);

 private:
  struct Memory {
    std::size_t workspace_bytes = 0;
    std::byte** workspace = nullptr;  ///< Receives it.
    detail::MultiStreamBuffer* held = nullptr;
  };

  /// What is known of the transport's links on one kind of device.
  struct LinkState {
    std::optional<bool> are_offered;
    std::bitset<detail::kLevels> connected;
  };

  /// The latest collective that ran a plan. On the host it has no event.
  struct LastPlan {
    Stream stream;
    std::optional<std::uint64_t> capture;
    detail::gpu::Event done;
  };

  LinkState& links_on(Stream stream) { return links_[stream.is_cuda() ? 1 : 0]; }
  const detail::Plan& plan_with(detail::PreparedCall& call, const detail::peer::Link* peer_memory,
                                bool has_links);
  bool has_links(std::string_view operation, Stream stream);
  /// Collective, unless all of `levels` are connected.
  void connect_links(detail::Call call, std::bitset<detail::kLevels> levels);
  Work run_plan(detail::PreparedCall& prepared, detail::Bindings& bindings, Stream stream,
                detail::MultiStreamBuffer* held, bool finishes);
  /// Orders `stream` after the last plan, as one NCCL communicator orders its calls. Transfers on
  /// two would share the wire, and a reduction would hold up the gather that a step waits for.
  void follow_last_plan(Stream stream) const;
  /// Numbers a call and, with Options::check, compares it among the ranks.
  void begin_collective(const detail::Call& call, const detail::CallSpec& spec, std::size_t chunks);
  Work run_call(const detail::Call& call, const Memory& memory, const Body& body);
  /// Records an event behind a call, for a link that it has used.
  detail::gpu::Event end_call(Stream stream);

  std::unique_ptr<detail::Transport> transport_;
  Options options_;
  std::vector<std::uint64_t> nodes_;
  detail::Hierarchy hierarchy_;
  std::shared_ptr<detail::Health> health_;
  std::array<LinkState, 2> links_;
  detail::PeerLinks peer_links_;
  detail::Counters counters_;
  detail::CallCache cache_;
  LastPlan last_plan_;
  std::uint64_t rng_rank_;
  std::uint64_t sequence_ = 0;
  bool has_transferred_ = false;  ///< In the call under way.
};

}  // namespace fp8comm
