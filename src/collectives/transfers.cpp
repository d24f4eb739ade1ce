// The transfers of Communicator::Impl, and their counters.

#include <algorithm>

#include "src/collectives/communicator_impl.hpp"
#include "src/runtime/launch.hpp"

namespace fp8comm {

using detail::Join;

Join Communicator::Impl::gather_bytes(const Call& call, const std::byte* send, std::byte* receive,
                                      std::size_t bytes_per_rank) {
  if (transport_->size() == 1) {
    detail::copy_bytes(receive, send, bytes_per_rank, call.stream);
    return {};
  }
  const auto wire = begin_transfer(call, bytes_per_rank);
  return transport_->all_gather(call, send, receive, bytes_per_rank);
}

Join Communicator::Impl::gather_slots(const Call& call, std::byte* buffer,
                                      const detail::GatherLayout& layout) {
  const int rank = transport_->rank();
  const std::size_t bytes = layout.offsets[rank + 1] - layout.offsets[rank];
  if (layout.even) return gather_bytes(call, buffer + layout.offsets[rank], buffer, bytes);
  const auto wire = begin_transfer(call, bytes);
  return transport_->all_gather_uneven(call, buffer, layout.offsets);
}

Join Communicator::Impl::broadcast_bytes(const Call& call, std::byte* buffer, std::size_t bytes,
                                         int root) {
  if (transport_->size() == 1 || bytes == 0) return {};
  const auto wire = begin_transfer(call, transport_->rank() == root ? bytes : 0);
  return transport_->broadcast(call, buffer, bytes, root);
}

Join Communicator::Impl::exchange(const Call& call, const std::byte* send,
                                  std::span<const std::size_t> send_offsets, std::byte* receive,
                                  std::span<const std::size_t> receive_offsets) {
  if (transport_->size() == 1) return gather_bytes(call, send, receive, send_offsets[1]);
  std::size_t bytes = 0;
  std::size_t remote = 0;
  for (int peer = 0; peer < transport_->size(); ++peer) {
    const std::size_t part = send_offsets[peer + 1] - send_offsets[peer];
    if (peer != transport_->rank()) bytes += part;
    if (is_remote(peer)) remote += part;
  }
  const auto wire = begin_transfer(call, bytes, remote);
  return transport_->all_to_all(call, send, send_offsets, receive, receive_offsets);
}

Join Communicator::Impl::transfer(const Call& call, std::span<const detail::PeerBuffer> sends,
                                  std::span<const detail::PeerBuffer> receives) {
  if (sends.empty() && receives.empty()) return {};
  std::size_t bytes = 0;
  std::size_t remote = 0;
  for (const detail::PeerBuffer& parcel : sends) {
    bytes += parcel.bytes;
    if (is_remote(parcel.peer)) remote += parcel.bytes;
  }
  const auto wire = begin_transfer(call, bytes, remote);
  return transport_->transfer(call, sends, receives);
}

void Communicator::Impl::take_maximum(const Call& call, std::byte* int32s, std::size_t bytes) {
  if (transport_->size() == 1) return;
  const std::size_t count = bytes / sizeof(std::int32_t);
  if (detail::peer::Link* link = link_for(call.operation, call.stream, bytes)) {
    detail::copy_bytes(begin_round(call, *link, bytes), int32s, bytes, call.stream);
    std::vector<detail::Term> terms;
    for (const std::byte* buffer : meet(call, *link, bytes)) terms.push_back({buffer});
    detail::Sum most{{.own_dtype = DType::i32}};
    most.result.strided = int32s;
    most.result.extent = {1, 1, 1, static_cast<std::int64_t>(count)};
    detail::run_plain_reduce({&most, 1}, {terms, ReduceOp::max}, call.stream);
    return link->poison_on_failure(std::array{detail::OutputRegion{int32s, bytes}}, call.stream);
  }
  const auto wire = begin_transfer(call, bytes);
  transport_->all_reduce_max(call, reinterpret_cast<std::int32_t*>(int32s), count);
}

std::byte* Communicator::Impl::begin_round(const Call& call, detail::peer::Link& link,
                                           std::size_t bytes) const {
  std::byte* buffer = link.next_buffer(call.stream);
  if (*options_.deterministic) detail::set_bytes(buffer, 0xFF, bytes, call.stream);
  return buffer;
}

std::span<std::byte* const> Communicator::Impl::meet(const Call& call, detail::peer::Link& link,
                                                     std::size_t bytes) {
  count(bytes, 0);
  {
    const std::scoped_lock lock(stats_mutex_);
    ++stats_.peer_collectives;
  }
  const detail::gpu::ProfilerRange range("wire");
  return link.barrier(call);
}

void Communicator::Impl::reduce_natively(const Call& call,
                                         std::span<const detail::Reduction> reductions,
                                         std::size_t bytes) {
  if (reductions.empty()) return;
  const auto wire = begin_transfer(call, bytes);
  transport_->reduce(call, reductions);
}

detail::gpu::ProfilerRange Communicator::Impl::begin_transfer(
    const Call& call, std::size_t bytes, std::optional<std::size_t> internode_bytes) {
  if (peers_.is_wanted() && !(call.stream.is_cuda() && transport_->queues_transfers()))
    peers_.finish_and_check(call.stream);
  count(bytes, internode_bytes.value_or(spans_nodes_ ? bytes : 0));
  return detail::gpu::ProfilerRange("wire");
}

void Communicator::Impl::count(std::size_t bytes, std::size_t internode_bytes) {
  has_transferred_ = true;
  const std::scoped_lock lock(stats_mutex_);
  ++stats_.collectives;
  stats_.wire_bytes += bytes;
  stats_.internode_bytes += internode_bytes;
}

void Communicator::Impl::count_original(std::size_t bytes) {
  const std::scoped_lock lock(stats_mutex_);
  if (transport_->size() > 1) stats_.original_bytes += bytes;
}

void Communicator::Impl::count_unquantized(std::size_t bytes, bool scatters) {
  if (transport_->size() == 1) return;
  std::size_t others = transport_->size() - 1;
  std::size_t remote = others + 1 - std::ranges::count(nodes_, nodes_[transport_->rank()]);
  if (!scatters) {
    others = 1;
    remote = spans_nodes_ ? 1 : 0;
  }
  count(others * bytes, remote * bytes);
  count_original(others * bytes);
}

void Communicator::Impl::count_fallbacks(std::string_view reason, std::size_t tensors) {
  const std::scoped_lock lock(stats_mutex_);
  if (transport_->size() > 1 && tensors > 0) stats_.fallbacks[std::string(reason)] += tensors;
}

Stats Communicator::Impl::stats() const {
  const std::scoped_lock lock(stats_mutex_);
  return stats_;
}

}  // namespace fp8comm
