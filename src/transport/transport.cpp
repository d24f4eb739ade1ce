#include "src/transport/transport.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "src/runtime/hash.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm::detail {
namespace {

[[noreturn]] void lacks(const Call& call) {
  throw Unsupported(fmt::format("{}: this transport does not offer it", call.operation));
}

}  // namespace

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
  return hash_of_text(identity);
}

int LinkRanks::place_of(int rank) const {
  return static_cast<int>(std::ranges::lower_bound(members, rank) - members.begin());
}

Join Transport::all_to_all(const Call& call, const std::byte* send,
                           std::span<const std::size_t> send_offsets, std::byte* receive,
                           std::span<const std::size_t> receive_offsets) {
  const auto buffers = [&](std::byte* data, std::span<const std::size_t> offsets) {
    std::vector<PeerBuffer> result;
    for (int peer = 0; peer < size(); ++peer) {
      const std::size_t bytes = offsets[peer + 1] - offsets[peer];
      if (bytes > 0 && peer != rank()) result.push_back({data + offsets[peer], bytes, peer});
    }
    return result;
  };
  copy_bytes(receive + receive_offsets[rank()], send + send_offsets[rank()],
             send_offsets[rank() + 1] - send_offsets[rank()], call.stream);
  return transfer(call, buffers(const_cast<std::byte*>(send), send_offsets),
                  buffers(receive, receive_offsets));
}

Join Transport::broadcast(const Call& call, std::byte* buffer, std::size_t bytes, int root) {
  if (rank() != root) return transfer(call, {}, std::array{PeerBuffer{buffer, bytes, root}});
  std::vector<PeerBuffer> sends;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != root) sends.push_back({buffer, bytes, peer});
  }
  return transfer(call, sends, {});
}

Join Transport::transfer(const Call& call, std::span<const PeerBuffer>,
                         std::span<const PeerBuffer>) {
  lacks(call);
}

void Transport::reduce(const Call& call, std::span<const Reduction>) { lacks(call); }

std::unique_ptr<Transport> Transport::split(const Call& call, std::span<const int>, std::uint64_t) {
  lacks(call);
}

int Transport::rank_among(std::span<const int> members) const {
  return static_cast<int>(std::ranges::find(members, rank()) - members.begin());
}

void greet(Transport& transport, const Call& call, std::span<const int> peers) {
  // Enough to reach a peer through each of the subgroups that share its messages.
  constexpr std::size_t kBytes = 256;
  Workspace buffer(*default_allocator(), (1 + peers.size()) * kBytes, call.stream);
  zero_bytes(buffer.data(), kBytes, call.stream);
  std::vector<PeerBuffer> sends;
  std::vector<PeerBuffer> receives;
  for (const int peer : peers) {
    sends.push_back({buffer.data(), kBytes, peer});
    receives.push_back({buffer.data() + sends.size() * kBytes, kBytes, peer});
  }
  try {
    wait_for(transport.transfer(call, sends, receives));
  } catch (...) {
    if (transport.may_still_write()) buffer.abandon(default_allocator());
    throw;
  }
}

void share(Transport& transport, const Call& call, std::span<const std::byte> own,
           std::span<std::byte> all) {
  if (transport.size() == 1) return copy_bytes(all.data(), own.data(), own.size(), Stream::host());
  const std::size_t slot = (own.size() + 15) / 16 * 16;
  std::vector<std::byte> host(slot * transport.size());
  std::ranges::copy(own, host.data() + transport.rank() * slot);
  Workspace buffer(*default_allocator(), host.size(), call.stream);
  copy_bytes(buffer.data(), host.data(), host.size(), call.stream);
  try {
    wait_for(
        transport.all_gather(call, buffer.data() + transport.rank() * slot, buffer.data(), slot));
    transport.drain();
    transport.check();
  } catch (...) {
    if (transport.may_still_write()) buffer.abandon(default_allocator());
    throw;
  }
  copy_bytes(host.data(), buffer.data(), host.size(), call.stream);
  synchronize(call.stream);
  for (int rank = 0; rank < transport.size(); ++rank) {
    std::copy_n(host.data() + rank * slot, own.size(), all.data() + rank * own.size());
  }
}

}  // namespace fp8comm::detail
