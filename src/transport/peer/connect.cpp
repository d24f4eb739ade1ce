#include "src/transport/peer/connect.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <random>

#include "src/runtime/gpu_sharing.hpp"
#include "src/runtime/hash.hpp"
#include "src/runtime/launch.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm::detail::peer {
namespace {

constexpr std::uint64_t kMagic = 0x7265657038706620;

/// What each rank tells the others, so that they can map its memory.
struct Handshake {
  std::uint64_t magic = kMagic;
  Segment::Handle segment;  ///< Only a node's first rank makes one.
  std::uint64_t process = 0;
  std::size_t capacity = 0;
  int rank = 0;
  int device = 0;
  std::byte* memory = nullptr;
  gpu::IpcHandle handle{};
};

std::uint64_t random_key() {
  std::random_device source;
  return std::uint64_t{source()} << 32 | source();
}

/// Identifies this process. Its id alone may repeat among containers, and a random key alone
/// survives a fork.
std::uint64_t this_process() {
  static const std::uint64_t key = random_key();
  return hash_of(key, getpid());
}

std::uint64_t probe_word(int rank, int round, std::size_t i) { return hash_of(rank, round, i); }

void copy_by_kernel(std::byte* to, const std::byte* from, std::int64_t bytes, Stream stream) {
  const Index extent = {1, 1, 1, bytes};
  Piece piece = copy_piece(to, DType::u8, extent, {{}, extent});
  piece.codes = mutable_bytes(from);
  run_unpack({piece}, {}, stream);
}

/// Uses each buffer twice without a pause, so that a stale cache or an early reuse would show.
void self_check(Link& link, const Call& call, std::chrono::milliseconds timeout) {
  constexpr int kRounds = 4;
  constexpr std::size_t kWords = 512;
  constexpr std::size_t kBytes = kWords * sizeof(std::uint64_t);
  const int size = link.signal_pad().size();
  const int rank = link.signal_pad().rank();
  const auto slot = [&](int round, int sender) { return std::size_t{1} * round * size + sender; };
  std::vector<std::uint64_t> words(slot(kRounds, 0) * kWords);
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t i = 0; i < kWords; ++i)
      words[slot(round, rank) * kWords + i] = probe_word(rank, round, i);
  }
  const std::size_t bytes = slot(kRounds, 0) * kBytes;
  const Workspace seen(*default_allocator(), bytes, call.stream);
  copy_bytes(seen.data(), words.data(), bytes, call.stream);
  link.reserve(kBytes);
  for (int round = 0; round < kRounds; ++round) {
    const auto place = [&](int sender) { return seen.data() + slot(round, sender) * kBytes; };
    copy_by_kernel(link.next_buffer(call.stream), place(rank), kBytes, call.stream);
    const auto buffers = link.barrier(call);
    for (int sender = 0; sender < size; ++sender)
      copy_by_kernel(place(sender), buffers[sender], kBytes, call.stream);
  }
  link.poison_on_failure({}, call.stream);
  const gpu::Event done = call.stream.is_cuda() ? gpu::record(call.stream) : nullptr;
  link.end_call(done);
  // The watchdog would wait for ever for a signal of its own that does not get through.
  for (const Backoff clock; done && !gpu::is_done(done); clock.pause()) {
    if (clock.waited() > timeout) link.signal_pad().fail(timed_out(call, clock.waited()));
  }
  copy_bytes(words.data(), seen.data(), bytes, call.stream);
  synchronize(call.stream);
  link.signal_pad().check();
  for (std::size_t i = 0; i < words.size(); ++i) {
    const auto sender = static_cast<int>(i / kWords % size);
    if (words[i] != probe_word(sender, static_cast<int>(i / kWords / size), i % kWords))
      throw Unsupported(fmt::format("the self-check read wrong bytes from rank {}",
                                    link.signal_pad().in_group(sender)));
  }
}

class Connector {
 public:
  Connector(Transport& transport, std::span<const int> node, Stream stream, std::size_t capacity)
      : transport_(transport),
        node_(node.begin(), node.end()),
        call_{"connecting peer memory", 0, stream},
        own_{.process = this_process(),
             .capacity = capacity,
             .rank = transport.rank(),
             .device = stream.device},
        buffers_{stream.device, capacity} {}

  Connection run(std::chrono::milliseconds timeout) {
    // All ranks have just exchanged messages, so a long wait means that signals do not work.
    const auto short_timeout =
        std::min<std::chrono::milliseconds>(timeout, std::chrono::seconds(20));
    attempt([&] { allocate(); });
    handshakes_ = share(transport_, call_, own_);
    require_alike();
    if (!all_succeeded()) return std::move(result_);
    attempt([&] { result_.link = map(short_timeout); });
    if (!all_succeeded()) return std::move(result_);
    attempt([&] { self_check(*result_.link, call_, short_timeout); });
    if (all_succeeded()) result_.link->set_timeout(timeout);
    return std::move(result_);
  }

 private:
  [[nodiscard]] bool on_gpu() const { return call_.stream.is_cuda(); }

  [[nodiscard]] std::size_t segment_bytes() const {
    return SignalPad::kBytes + (on_gpu() ? 0 : 2 * own_.capacity * node_.size());
  }

  void allocate() {
    free_retired();
    if (own_.rank == node_.front()) {
      segment_ = Segment::create(random_key(), segment_bytes());
      own_.segment = segment_->handle();
    }
    if (!on_gpu()) return;
    buffers_.own = gpu::allocate_shareable(2 * own_.capacity);
    own_.memory = buffers_.own.get();
    own_.handle = gpu::export_memory(own_.memory);
  }

  void require_alike() const {
    for (int rank = 0; rank < transport_.size(); ++rank) {
      const Handshake& handshake = handshakes_[rank];
      const char* field = handshake.magic != kMagic || handshake.rank != rank ? "FP8COMM_TRANSPORT"
                          : handshake.capacity != own_.capacity               ? "chunk_bytes"
                          : (handshake.device >= 0) != on_gpu() ? "whether the call is on a GPU"
                                                                : nullptr;
      if (field == nullptr) continue;
      throw Mismatch(fmt::format("{}: rank {} and rank {} differ in {}", call_.operation, own_.rank,
                                 rank, field));
    }
  }

  std::unique_ptr<Link> map(std::chrono::milliseconds timeout) {
    segment_ = Segment::open(handshakes_[node_.front()].segment, segment_bytes());
    for (int place = 0; place < std::ssize(node_); ++place)
      buffers_.starts.push_back(address_of(place));
    return std::make_unique<Link>(SignalPad(segment_, own_.rank, node_), buffers_, timeout,
                                  transport_.abort_flag());
  }

  std::byte* address_of(int place) {
    const Handshake& handshake = handshakes_[node_[place]];
    if (!on_gpu()) return segment_->data() + SignalPad::kBytes + 2 * own_.capacity * place;
    if (handshake.process != own_.process)
      return buffers_.imported.emplace_back(gpu::import_memory(handshake.handle)).get();
    if (handshake.rank != own_.rank) buffers_.threads.push_back(place);
    if (handshake.device != own_.device) gpu::enable_peer_access(handshake.device);
    return handshake.memory;
  }

  template <class Step>
  void attempt(Step step) {
    try {
      step();
    } catch (const std::exception& error) {
      fmt::format_to_n(problem_.data(), problem_.size() - 1, "rank {}: {}", own_.rank,
                       error.what());
      if (result_.link) result_.link->signal_pad().fail(error);
    }
  }

  bool all_succeeded() {
    for (const auto& problem : share(transport_, call_, problem_)) {
      if (result_.obstacle.empty()) result_.obstacle = problem.data();
    }
    if (result_.obstacle.empty()) return true;
    result_.link.reset();
    buffers_.imported.clear();
    share(transport_, call_, 0);  // No rank frees what another has yet to unmap.
    return false;
  }

  Transport& transport_;
  std::vector<int> node_;
  Call call_;
  Handshake own_;
  std::vector<Handshake> handshakes_;
  std::array<char, 256> problem_{};
  std::shared_ptr<Segment> segment_;
  Buffers buffers_;
  Connection result_;
};

}  // namespace

Connection connect(Transport& transport, std::span<const int> node, Stream stream,
                   std::size_t capacity, std::chrono::milliseconds timeout) {
  return Connector(transport, node, stream, capacity).run(timeout);
}

}  // namespace fp8comm::detail::peer
