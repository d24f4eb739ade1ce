#include <algorithm>
#include <functional>

#include "src/collectives/communicator_impl.hpp"
#include "src/collectives/make_communicator.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm {
namespace {

std::vector<std::uint64_t> nodes_of(const detail::Transport& transport, const Options& options) {
  std::vector<std::uint64_t> nodes = transport.nodes();
  for (int rank = 0; options.ranks_per_node && rank < transport.size(); ++rank) {
    nodes[rank] = rank / *options.ranks_per_node;
  }
  return nodes;
}

}  // namespace

Communicator detail::make_communicator(std::unique_ptr<Transport> transport,
                                       const Options& options) {
  require_rank_limit(transport->size());
  const int rank = transport->rank();
  return Communicator::Impl::wrap(
      std::make_unique<Communicator::Impl>(std::move(transport), resolve(options), rank));
}

Communicator::Impl::Impl(std::unique_ptr<detail::Transport> transport, Options options,
                         std::uint64_t rng_rank)
    : transport_(std::move(transport)),
      options_(std::move(options)),
      health_(std::make_shared<detail::Health>(
          transport_->rank(),
          detail::Health::Hooks{[this] {
                                  peers_.check();  // First, since it names the call.
                                  transport_->check();
                                },
                                [this](const std::exception& error) { peers_.withdraw(error); }})),
      nodes_(nodes_of(*transport_, options_)),
      flat_(nodes_, false),
      by_node_(nodes_, true),
      spans_nodes_(std::ranges::adjacent_find(nodes_, std::not_equal_to()) != nodes_.end()),
      peers_(*transport_, options_, spans_nodes_),
      rng_rank_(rng_rank) {}

Communicator::Impl::~Impl() {
  transport_->drain();
  peers_.drain();
  health_->detach();
}

Work Communicator::Impl::run(std::string_view operation, Stream stream, std::size_t workspace_bytes,
                             const Sign& sign, const Body& body) {
  // Whatever the call, so that ranks which disagree on it still connect together.
  if (peers_.find(stream) == nullptr) connection(operation, stream);
  return run({operation, sequence_ + 1, stream}, workspace_bytes,
             [&](const Call& call, std::byte* workspace) {
               ++sequence_;
               if (*options_.check && transport_->size() > 1) {
                 detail::Signature signature(operation, options_, transport_->size());
                 sign(signature);
                 peers_.finish_and_check(stream);
                 signature.compare(*transport_, call);
               }
               body(call, workspace);
             });
}

Work Communicator::Impl::run_among_peers(std::string_view operation, Stream stream,
                                         const Body& body) {
  return run({operation, 0, stream}, 0, body);
}

Work Communicator::Impl::run(const Call& call, std::size_t workspace_bytes, const Body& body) {
  health_->check();
  transport_->accept(call);
  const detail::gpu::DeviceGuard guard(call.stream);
  const bool captured = call.stream.is_cuda() && detail::gpu::is_capturing(call.stream);
  if (captured && (*options_.check || !transport_->can_be_captured())) {
    throw Unsupported(fmt::format(
        "{}: the stream is capturing a CUDA graph, which cannot hold {}; make the call outside it",
        call.operation, *options_.check ? "the wait of FP8COMM_CHECK" : "this group's transfers"));
  }
  const detail::gpu::ProfilerRange range(call.operation);
  detail::Workspace workspace(*options_.allocator, workspace_bytes, call.stream);
  if (*options_.deterministic)
    detail::set_bytes(workspace.data(), 0xFF, workspace_bytes, call.stream);
  has_transferred_ = false;
  const auto state = std::make_shared<Work::State>(Work::State{health_, nullptr, captured});
  try {
    try {
      body(call, workspace.data());
    } catch (...) {
      if (peers_.is_wanted()) end_call(call.stream);
      throw;
    }
    state->done = end_call(call.stream);
  } catch (...) {
    if (may_still_write()) workspace.abandon(options_.allocator);
    health_->fail(call);
  }
  if (!call.stream.is_cuda()) health_->check();
  return Work(state);
}

detail::gpu::Event Communicator::Impl::end_call(Stream stream) {
  detail::gpu::Event done = stream.is_cuda() ? detail::gpu::record(stream) : nullptr;
  if (const auto* known = peers_.find(stream); known != nullptr && known->link)
    known->link->end_call(done);
  return done;
}

const detail::peer::Connection* Communicator::Impl::connection(std::string_view operation,
                                                               Stream stream) {
  if (!peers_.is_wanted()) return nullptr;
  const detail::gpu::DeviceGuard guard(stream);
  if (stream.is_cuda() && detail::gpu::is_capturing(stream)) return nullptr;
  if (const auto* known = peers_.find(stream)) return known;
  const Call call{operation, 0, stream};
  health_->check();
  transport_->accept(call);
  try {
    return &peers_.connect(stream);
  } catch (...) {
    health_->fail(call);
  }
}

detail::peer::Link* Communicator::Impl::link_for(std::string_view operation, Stream stream,
                                                 std::size_t bytes) {
  const auto* known = bytes == 0 ? nullptr : connection(operation, stream);
  if (known == nullptr || !known->link || bytes > known->link->capacity()) return nullptr;
  if (known->link->device() != stream.device) {
    throw Unsupported(
        fmt::format("{}: the stream is on CUDA device {}; this rank's peer memory is on device {}",
                    operation, stream.device, known->link->device()));
  }
  if (const auto timeout = transport_->owners_timeout(stream)) known->link->set_timeout(*timeout);
  known->link->reserve(bytes);
  return known->link.get();
}

detail::Frame Communicator::Impl::frame_for(const Call& call,
                                            const std::optional<detail::Header>& header) const {
  detail::Frame frame{header.value_or(detail::Header{})};
  frame.header.sequence = static_cast<std::uint32_t>(call.sequence);
  frame.pad_pieces = true;
  frame.fault = health_->fault_for(call);
  return frame;
}

detail::RngKey Communicator::Impl::rng_key_for(const Call& call,
                                               std::span<const detail::Sharding> items) {
  const auto source = detail::rng_key_source.load();
  const auto draws = [](const detail::Sharding& item) {
    return item.source == detail::Source::quantize && item.recipe.stochastic;
  };
  if (source != nullptr && std::ranges::any_of(items, draws)) return source(call.stream);
  return {.value = call.sequence};
}

Communicator::Communicator(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Communicator::Communicator(Communicator&& other) noexcept = default;
Communicator& Communicator::operator=(Communicator&& other) noexcept = default;
Communicator::~Communicator() = default;

Communicator::Impl& Communicator::impl() const {
  FP8COMM_REQUIRE(impl_ != nullptr, "this communicator has been moved from");
  return *impl_;
}

int Communicator::rank() const { return impl().transport().rank(); }

int Communicator::size() const { return impl().transport().size(); }

std::chrono::milliseconds Communicator::timeout() const { return impl().options().timeout; }

std::uint64_t Communicator::node_of(int rank) const {
  detail::require_rank(rank, size(), "node_of", "rank");
  return impl().nodes()[rank];
}

std::optional<std::string> Communicator::peer_obstacle(Stream stream) {
  if (!*impl().options().peer_memory) return "neither Options nor FP8COMM_TRANSPORT asks for it";
  if (size() == 1) return {};
  const auto* connection = impl().connection("peer_obstacle", stream);
  if (connection == nullptr) return "the stream is capturing a CUDA graph";
  return connection->link ? std::nullopt : std::optional(connection->obstacle);
}

Stats Communicator::stats() const { return impl().stats(); }

}  // namespace fp8comm
