#include "src/communicator/group.hpp"

#include "src/communicator/signature.hpp"
#include "src/runtime/require.hpp"
#include "src/runtime/rng.hpp"

namespace fp8comm {
namespace {

using detail::Bindings;
using detail::Call;
using detail::Plan;
using detail::PreparedCall;

std::vector<std::uint64_t> nodes_of(const detail::Transport& transport, const Options& options) {
  std::vector<std::uint64_t> nodes = transport.nodes();
  for (int rank = 0; options.ranks_per_node && rank < transport.size(); ++rank) {
    nodes[rank] = rank / *options.ranks_per_node;
  }
  return nodes;
}

std::optional<std::uint64_t> capture_of(Stream stream) {
  const detail::gpu::DeviceGuard guard(stream);
  return stream.is_cuda() ? detail::gpu::capture_id(stream) : std::nullopt;
}

bool is_captured(Stream stream) { return capture_of(stream).has_value(); }

/// A stochastic call takes one whether or not this rank has anything to quantize.
detail::RngKey rng_key_for(const Call& call, const detail::CallSpec& spec) {
  const auto source = detail::rng_key_source.load();
  if (source != nullptr && spec.is_stochastic()) return source(call.stream);
  return {.value = call.sequence};
}

}  // namespace

Communicator::Impl::Impl(std::unique_ptr<detail::Transport> transport, Options options,
                         std::uint64_t rng_rank)
    : transport_(std::move(transport)),
      options_(std::move(options)),
      nodes_(nodes_of(*transport_, options_)),
      hierarchy_(nodes_),
      health_(std::make_shared<detail::Health>(
          rank(), hierarchy_.by_aggregator(rank()),
          detail::Health::Hooks{
              [this] {
                peer_links_.check();  // First, since it names the call.
                transport_->check();
              },
              [this](const std::exception& error) { peer_links_.withdraw(error); }})),
      peer_links_(*transport_, options_, hierarchy_),
      counters_(nodes_, rank()),
      cache_(size()),
      rng_rank_(rng_rank) {}

Communicator::Impl::~Impl() {
  transport_->drain();
  peer_links_.drain();
  health_->detach();
}

const Plan& Communicator::Impl::plan_for(PreparedCall& call, Stream stream) {
  // Whatever the call, so that ranks which disagree on it still connect together.
  const auto* connected = connection(call.spec.operation, stream);
  detail::peer::Link* link = connected != nullptr ? connected->link.get() : nullptr;
  const Plan* plan = &plan_with(call, link, has_links(call.spec.operation, stream));
  if ((plan->levels & ~links_on(stream).connected).any() && is_captured(stream))
    plan = &plan_with(call, link, false);
  if (link == nullptr || plan->peer_bytes == 0) return *plan;
  if (link->device() != stream.device) {
    throw Unsupported(
        fmt::format("{}: the stream is on CUDA device {}; this rank's peer memory is on device {}",
                    call.spec.operation, stream.device, link->device()));
  }
  if (const auto timeout = transport_->owners_timeout(stream)) link->set_timeout(*timeout);
  link->reserve(plan->peer_bytes);
  return *plan;
}

const Plan& Communicator::Impl::plan_with(PreparedCall& call, const detail::peer::Link* peer_memory,
                                          bool has_links) {
  std::optional<Plan>& plan = call.plans[(peer_memory != nullptr ? 1 : 0) + (has_links ? 2 : 0)];
  if (!plan) {
    detail::PlanBuilder builder({rank(), nodes_, *options_.chunk_bytes,
                                 peer_memory != nullptr ? peer_memory->capacity() : 0,
                                 *options_.deterministic, has_links});
    call.planner(builder, call.spec);
    plan = std::move(builder).finish(
        call.spec, detail::hash_of(*options_.chunk_bytes, options_.ranks_per_node.value_or(0)));
  }
  return *plan;
}

bool Communicator::Impl::has_links(std::string_view operation, Stream stream) {
  std::optional<bool>& are_offered = links_on(stream).are_offered;
  if (!are_offered) {
    transport_->accept({operation, 0, stream});
    are_offered = transport_->has_links(stream);
  }
  return *are_offered;
}

void Communicator::Impl::connect_ahead(Stream stream) {
  constexpr std::string_view kName = "connecting links";
  // Two ranks mostly need none.
  if (size() <= 2 || !has_links(kName, stream) || is_captured(stream)) return;
  const auto* peers = connection(kName, stream);
  std::bitset<detail::kLevels> levels;
  levels[static_cast<std::size_t>(hierarchy_.first_level())] = peers == nullptr || !peers->link;
  if (hierarchy_.has_two_levels()) {
    for (const detail::Level level : {detail::Level::network, detail::Level::network_gathers})
      levels.set(static_cast<std::size_t>(level));
  }
  run_call({kName, 0, stream}, {}, [&](const Call& call) { connect_links(call, levels); });
}

void Communicator::Impl::connect_links(Call call, std::bitset<detail::kLevels> levels) {
  auto& connected = links_on(call.stream).connected;
  for (std::size_t level = 0; level < detail::kLevels; ++level) {
    if (!levels[level] || connected[level]) continue;
    call.level = static_cast<detail::Level>(level);
    transport_->connect_link(call, hierarchy_.link_of(rank(), call.level));
    connected.set(level);
  }
}

Work Communicator::Impl::execute(PreparedCall& call, Bindings bindings, Stream stream,
                                 detail::MultiStreamBuffer* held) {
  return run_plan(call, bindings, stream, held, true);
}

Work Communicator::Impl::start(PreparedCall& call, Bindings& bindings, Stream stream,
                               detail::MultiStreamBuffer* held) {
  return run_plan(call, bindings, stream, held, false);
}

Work Communicator::Impl::run_plan(PreparedCall& prepared, Bindings& bindings, Stream stream,
                                  detail::MultiStreamBuffer* held, bool finishes) {
  const detail::CallSpec& spec = prepared.spec;
  const Plan& plan = plan_for(prepared, stream);
  const auto body = [&](const Call& call) {
    begin_collective(call, spec, plan.agreed_chunks);
    connect_links(call, plan.levels);
    const detail::RngKey key = rng_key_for(call, spec);
    bindings.allocator = options_.allocator.get();
    bindings.rng_key = key.value;
    bindings.rng_rank = rng_rank_;
    bindings.frame = {.header = plan.header.value_or(detail::Header{}),
                      .pad_pieces = true,
                      .device_rng_offset = key.on_device.get(),
                      .fault = plan.header ? health_->fault_for(call) : nullptr};
    bindings.frame.header.sequence = static_cast<std::uint32_t>(call.sequence);
    const detail::Links links{*transport_,
                              plan.peer_bytes > 0 ? peer_links_.find(stream)->link.get() : nullptr,
                              [&](const detail::Stage& stage) {
                                if (plan.levels.any() && !has_transferred_)
                                  follow_last_plan(stream);
                                begin_transfer(call, stage.link, stage.traffic);
                              }};
    detail::start(plan, bindings, links, call);
    if (finishes) detail::finish(plan, bindings, stream);
    counters_.add_original(spec.original_bytes);
    for (const auto& [reason, tensors] : spec.fallbacks) counters_.add_fallbacks(reason, tensors);
  };
  Work work = run_call({spec.operation, sequence_ + 1, stream},
                       {plan.workspace_bytes(), &bindings.workspace, held}, body);
  const Work::State& state = *work.state_;
  last_plan_ = {stream, state.captured ? capture_of(stream) : std::nullopt, state.done};
  return work;
}

void Communicator::Impl::follow_last_plan(Stream stream) const {
  const auto& [last_stream, capture, done] = last_plan_;
  if (!done || !stream.is_cuda() || stream == last_stream || !transport_->queues_transfers())
    return;
  // No wait may lead into a graph's capture, or out of it.
  if (capture == capture_of(stream)) detail::gpu::order_after(stream, done);
}

Work Communicator::Impl::run(std::string_view operation, Stream stream, const Body& body) {
  connection(operation, stream);
  return run_call({operation, sequence_ + 1, stream}, {}, [&](const Call& call) {
    begin_collective(call, {operation}, 0);
    body(call);
  });
}

Work Communicator::Impl::run_point_to_point(std::string_view operation, Stream stream,
                                            const Body& body) {
  return run_call({operation, 0, stream}, {}, body);
}

void Communicator::Impl::begin_collective(const Call& call, const detail::CallSpec& spec,
                                          std::size_t chunks) {
  ++sequence_;
  if (!*options_.check || size() == 1) return;
  peer_links_.finish_and_check(call.stream);
  detail::Signature(spec, chunks, options_, size()).compare(*transport_, call);
}

Work Communicator::Impl::run_call(const Call& call, const Memory& memory, const Body& body) {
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
  detail::Workspace workspace(*options_.allocator, memory.workspace_bytes, call.stream);
  if (memory.workspace != nullptr) *memory.workspace = workspace.data();
  if (*options_.deterministic)
    detail::set_bytes(workspace.data(), 0xFF, memory.workspace_bytes, call.stream);
  has_transferred_ = false;
  const auto state = std::make_shared<Work::State>(Work::State{health_, nullptr, captured});
  try {
    try {
      body(call);
    } catch (...) {
      if (peer_links_.is_wanted()) end_call(call.stream);
      throw;
    }
    state->done = end_call(call.stream);
  } catch (...) {
    if (has_transferred_ && transport_->may_still_write()) {
      workspace.abandon(options_.allocator);
      if (memory.held != nullptr) memory.held->abandon();
    }
    health_->fail(call);
  }
  if (!call.stream.is_cuda()) health_->check();
  return Work(state);
}

void Communicator::Impl::begin_transfer(const Call& call, detail::Link link,
                                        const detail::Traffic& traffic) {
  if (link == detail::Link::transport && peer_links_.is_wanted() &&
      !(call.stream.is_cuda() && transport_->queues_transfers()))
    peer_links_.finish_and_check(call.stream);
  has_transferred_ = true;
  counters_.add_transfer(link, traffic);
}

detail::gpu::Event Communicator::Impl::end_call(Stream stream) {
  detail::gpu::Event done = stream.is_cuda() ? detail::gpu::record(stream) : nullptr;
  if (const auto* known = peer_links_.find(stream); known != nullptr && known->link)
    known->link->end_call(done);
  return done;
}

const detail::peer::Connection* Communicator::Impl::connection(std::string_view operation,
                                                               Stream stream) {
  if (!peer_links_.is_wanted()) return nullptr;
  if (is_captured(stream)) return nullptr;
  if (const auto* known = peer_links_.find(stream)) return known;
  const detail::gpu::DeviceGuard guard(stream);
  const Call call{operation, 0, stream};
  health_->check();
  transport_->accept(call);
  try {
    return &peer_links_.connect(stream);
  } catch (...) {
    health_->fail(call);
  }
}

}  // namespace fp8comm
