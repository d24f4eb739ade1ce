#include "src/transport/peer/link.hpp"

#include <algorithm>
#include <list>
#include <mutex>

#include "src/runtime/gpu_sharing.hpp"

namespace fp8comm::detail::peer {
namespace {

/// The memory of a destroyed link. CUDA forbids freeing it while another process has it mapped, and
/// ranks end in any order.
struct Retired {
  SignalPad pad;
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
    if (!entry->pad.is_anyone_present()) unused.splice(unused.end(), retired(), entry);
  }
}

Link::Link(SignalPad pad, Buffers buffers, std::chrono::milliseconds timeout, AbortFlag aborted)
    : pad_(std::move(pad)),
      buffers_(std::move(buffers)),
      timeout_(timeout),
      words_(device() < 0 ? &pad_.words()
                          : reinterpret_cast<SignalPad::Words*>(pad_.segment().on_device())),
      watchdog_(std::make_unique<PeerWatchdog>(pad_, std::move(aborted))) {
  for (int rank = 0; rank < pad_.size(); ++rank) {
    tables_[0].push_back(buffers_.starts[rank]);
    tables_[1].push_back(buffers_.starts[rank] + capacity());
    if (rank == pad_.rank()) continue;
    others_.push_back(rank);
    arrivals_.push_back(&words_->ranks[rank].arrived);
  }
}

Link::~Link() {
  using namespace std::chrono_literals;
  if (device() < 0) return;
  try {
    const gpu::DeviceGuard guard(Stream::cuda(device()));
    const gpu::RelaxedCaptureGuard relaxed;
    drain();
    await_readers();
    const bool has_importers = !buffers_.imported.empty();
    buffers_.imported.clear();
    watchdog_.reset();
    // Processes mostly end together, and this one may never call free_retired() again.
    const Backoff backoff;
    while (has_importers && pad_.is_anyone_present() && backoff.waited() < 250ms) backoff.pause();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the device is lost, and reads no more.
  }
  {
    const std::scoped_lock lock(retired_mutex);
    retired().push_back({pad_, std::move(buffers_.own)});
  }
  free_retired();
}

// The process may exit next, and its buffers would vanish while others read them.
void Link::await_readers() const {
  const Backoff backoff;
  const auto reads = [&](int rank) {
    return !has_reached(load(pad_.signals(rank).finished), round_) && pad_.is_present(rank);
  };
  while (std::ranges::any_of(others_, reads) && !pad_.has_failed()) {
    if (backoff.waited() > timeout_)
      pad_.fail(timed_out({"destroying a communicator"}, backoff.waited()));
    backoff.pause();
  }
}

void Link::reserve(std::size_t bytes) {
  if (device() >= 0 || bytes <= reserved_) return;
  const Segment& segment = pad_.segment();
  for (const auto& table : tables_) segment.reserve(table[pad_.rank()] - segment.data(), bytes);
  reserved_ = bytes;
}

std::byte* Link::next_buffer(Stream stream) {
  if (stream.is_cuda() && !in_call_) {
    const std::uint64_t id = gpu::stream_id(stream);
    if (last_call_ && id != last_stream_) gpu::order_after(stream, last_call_);
    last_stream_ = id;
  }
  in_call_ = true;
  return tables_[(round_ + 1) % 2][pad_.rank()];
}

std::span<std::byte* const> Link::barrier(const Call& call) {
  round_ = watchdog_->watch(call, timeout_);
  std::uint32_t& own = words_->ranks[pad_.rank()].arrived;
  const bool at_once = call.stream.is_cuda() && buffers_.threads.empty();
  if (call.stream.is_cuda()) {
    gpu::signal(&own, std::span(arrivals_).first(at_once ? arrivals_.size() : 0), round_,
                call.stream);
  } else {
    store(own, round_);
  }
  store(pad_.signals(pad_.rank()).queued, round_);
  if (!call.stream.is_cuda()) {
    await(call, others_, &RankSignals::arrived);
  } else if (!at_once) {
    // Streams of one process may share a queue of the hardware, and some CUDA calls wait for all
    // of them. So no wait is queued before the arrivals that end it.
    await(call, buffers_.threads, &RankSignals::queued);
    gpu::signal(nullptr, arrivals_, round_, call.stream);
  }
  // After a failure the ranks no longer keep in step, so each reads only its own buffer, and
  // poison_on_failure() discards the result.
  std::vector<std::byte*>& table = tables_[round_ % 2];
  if (pad_.has_failed()) std::ranges::fill(table, +table[pad_.rank()]);
  return table;
}

void Link::await(const Call& call, const std::vector<int>& ranks,
                 std::uint32_t RankSignals::* counter) const {
  const Backoff backoff;
  for (const int rank : ranks) {
    while (!has_reached(load(pad_.signals(rank).*counter), round_) && !pad_.has_failed()) {
      // The watchdog times out first, unless the GPU is lost and this rank never arrives.
      if (backoff.waited() > timeout_ + std::chrono::seconds(1))
        pad_.fail(timed_out(call, backoff.waited()));
      backoff.pause();
    }
  }
}

void Link::poison_on_failure(std::span<const OutputRegion> outputs, Stream stream) {
  run_poison_on_failure({&words_->failed, &words_->ranks[pad_.rank()].finished, round_}, outputs,
                        stream);
}

void Link::end_call(const gpu::Event& done) {
  if (std::exchange(in_call_, false)) last_call_ = done;
}

void Link::drain() const {
  const Backoff backoff;
  while (last_call_ && !gpu::is_done(last_call_)) backoff.pause();
}

}  // namespace fp8comm::detail::peer
