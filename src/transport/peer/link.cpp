#include "src/transport/peer/link.hpp"

#include <algorithm>
#include <list>
#include <mutex>

#include "src/runtime/gpu_sharing.hpp"

namespace fp8comm::detail::peer {
namespace {

/// CUDA forbids freeing memory that another process has mapped, and ranks go in any order.
struct Retired {
  Board board;
  std::shared_ptr<std::byte> memory;
};

std::mutex retired_mutex;

std::list<Retired>& retired() {
  static auto& list = *new std::list<Retired>;  // CUDA may be gone before static destructors run.
  return list;
}

}  // namespace

void free_retired() {
  std::list<Retired> unused;  // Freeing waits for the GPU, so it comes after the lock.
  const std::scoped_lock lock(retired_mutex);
  for (auto each = retired().begin(); each != retired().end();) {
    const auto entry = each++;
    if (!entry->board.is_anyone_present()) unused.splice(unused.end(), retired(), entry);
  }
}

Link::Link(Board board, Buffers buffers, std::chrono::milliseconds timeout, AbortFlag aborted)
    : board_(std::move(board)),
      buffers_(std::move(buffers)),
      timeout_(timeout),
      words_(device() < 0 ? &board_.words()
                          : reinterpret_cast<Board::Words*>(board_.segment().on_device())),
      warden_(std::make_unique<Warden>(board_, std::move(aborted))) {
  for (int rank = 0; rank < board_.size(); ++rank) {
    tables_[0].push_back(buffers_.starts[rank]);
    tables_[1].push_back(buffers_.starts[rank] + capacity());
    if (rank == board_.rank()) continue;
    others_.push_back(rank);
    arrivals_.push_back(&words_->seats[rank].arrived);
  }
}

Link::~Link() {
  using namespace std::chrono_literals;
  if (device() < 0) return;
  try {
    const gpu::DeviceGuard guard(Stream::cuda(device()));
    const gpu::OutsideCapture outside;
    drain();
    await_readers();
    const bool has_importers = !buffers_.imported.empty();
    buffers_.imported.clear();
    warden_.reset();
    // Processes mostly go together, and none would come back to free this one's memory.
    const Backoff backoff;
    while (has_importers && board_.is_anyone_present() && backoff.waited() < 250ms) backoff.pause();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the device is lost, and reads no more.
  }
  {
    const std::scoped_lock lock(retired_mutex);
    retired().push_back({board_, std::move(buffers_.own)});
  }
  free_retired();
}

// The process may exit next, and take its buffers along.
void Link::await_readers() const {
  const Backoff backoff;
  const auto reads = [&](int rank) {
    return !has_reached(load(board_.seat(rank).finished), round_) && board_.is_present(rank);
  };
  while (std::ranges::any_of(others_, reads) && !board_.has_failed()) {
    if (backoff.waited() > timeout_)
      board_.fail(timed_out({"destroying a communicator"}, backoff.waited()));
    backoff.pause();
  }
}

void Link::reserve(std::size_t bytes) {
  if (device() >= 0 || bytes <= reserved_) return;
  const Segment& segment = board_.segment();
  for (const auto& table : tables_) segment.reserve(table[board_.rank()] - segment.data(), bytes);
  reserved_ = bytes;
}

std::byte* Link::begin(Stream stream) {
  if (stream.is_cuda() && !in_call_) {
    const std::uint64_t id = gpu::stream_id(stream);
    if (last_call_ && id != last_stream_) gpu::order_after(stream, last_call_);
    last_stream_ = id;
  }
  in_call_ = true;
  return tables_[(round_ + 1) % 2][board_.rank()];
}

std::span<std::byte* const> Link::meet(const Call& call) {
  round_ = warden_->watch(call, timeout_);
  std::uint32_t& own = words_->seats[board_.rank()].arrived;
  const bool at_once = call.stream.is_cuda() && buffers_.threads.empty();
  if (call.stream.is_cuda()) {
    gpu::signal(&own, std::span(arrivals_).first(at_once ? arrivals_.size() : 0), round_,
                call.stream);
  } else {
    store(own, round_);
  }
  store(board_.seat(board_.rank()).queued, round_);
  if (!call.stream.is_cuda()) {
    await(call, others_, &Seat::arrived);
  } else if (!at_once) {
    // Streams of one process may share a queue of the hardware, and some CUDA calls wait for all
    // of them. So no wait is queued before the arrivals that end it.
    await(call, buffers_.threads, &Seat::queued);
    gpu::signal(nullptr, arrivals_, round_, call.stream);
  }
  // Ranks that have been released no longer keep in step, and the seal discards what is read.
  std::vector<std::byte*>& table = tables_[round_ % 2];
  if (board_.has_failed()) std::ranges::fill(table, +table[board_.rank()]);
  return table;
}

void Link::await(const Call& call, const std::vector<int>& ranks,
                 std::uint32_t Seat::* counter) const {
  const Backoff backoff;
  for (const int rank : ranks) {
    while (!has_reached(load(board_.seat(rank).*counter), round_) && !board_.has_failed()) {
      // The warden comes first, unless the GPU is lost and this rank never arrives.
      if (backoff.waited() > timeout_ + std::chrono::seconds(1))
        board_.fail(timed_out(call, backoff.waited()));
      backoff.pause();
    }
  }
}

void Link::seal(std::span<const Region> outputs, Stream stream) {
  run_seal({&words_->failed, &words_->seats[board_.rank()].finished, round_}, outputs, stream);
}

void Link::end_call(const gpu::Event& done) {
  if (std::exchange(in_call_, false)) last_call_ = done;
}

void Link::drain() const {
  const Backoff backoff;
  while (last_call_ && !gpu::is_done(last_call_)) backoff.pause();
}

}  // namespace fp8comm::detail::peer
