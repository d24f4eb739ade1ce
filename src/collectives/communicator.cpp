#include <algorithm>
#include <cstdlib>
#include <functional>

#include "src/collectives/communicator_impl.hpp"
#include "src/collectives/make_communicator.hpp"
#include "src/runtime/parse_size.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm {

Options detail::resolve(Options options) {
  // Steady clocks count nanoseconds in 64 bits, so a much longer timeout would wrap.
  constexpr std::chrono::milliseconds kCentury = std::chrono::years(100);
  constexpr std::size_t kSmallestChunk = 4096;
  constexpr std::size_t kLargestChunk = std::size_t{1} << 50;
  FP8COMM_REQUIRE(options.timeout.count() > 0, "Options::timeout is {} ms; it must be positive",
                  options.timeout.count());
  options.timeout = std::min(options.timeout, kCentury);

  const char* source = options.chunk_bytes ? "Options::chunk_bytes" : "FP8COMM_CHUNK_BYTES";
  if (!options.chunk_bytes) {
    const char* text = std::getenv(source);
    options.chunk_bytes = text != nullptr ? parse_size(text, source) : std::size_t{256} << 20;
  }
  FP8COMM_REQUIRE(*options.chunk_bytes >= kSmallestChunk, "{} is {}; it takes at least {} bytes",
                  source, *options.chunk_bytes, kSmallestChunk);
  options.chunk_bytes = std::min(*options.chunk_bytes, kLargestChunk);
  if (!options.allocator) options.allocator = default_allocator();
  return options;
}

Communicator detail::make_communicator(std::unique_ptr<Transport> transport,
                                       const Options& options) {
  return Communicator(std::make_unique<Communicator::Impl>(std::move(transport), resolve(options)));
}

Communicator::Impl::Impl(std::unique_ptr<detail::Transport> transport, Options options)
    : transport_(std::move(transport)),
      options_(std::move(options)),
      health_(std::make_shared<detail::Health>(*transport_)),
      spans_nodes_(std::ranges::adjacent_find(transport_->nodes(), std::not_equal_to()) !=
                   transport_->nodes().end()) {}

Communicator::Impl::~Impl() {
  transport_->drain();
  health_->detach();
}

Stats Communicator::Impl::stats() const {
  const std::scoped_lock lock(stats_mutex_);
  return stats_;
}

void Communicator::Impl::count_transfer(std::size_t bytes) {
  const std::scoped_lock lock(stats_mutex_);
  ++stats_.collectives;
  stats_.wire_bytes += bytes;
  if (spans_nodes_) stats_.internode_bytes += bytes;
}

void Communicator::Impl::count_original(std::size_t bytes) {
  const std::scoped_lock lock(stats_mutex_);
  stats_.original_bytes += bytes;
}

void Communicator::Impl::refuse_capture(const detail::Call& call) {
  if (!call.stream.is_cuda() || !detail::gpu::is_capturing(call.stream)) return;
  throw Unsupported(
      fmt::format("{}: the stream is capturing a CUDA graph; make the call outside the capture",
                  call.operation));
}

Work Communicator::Impl::conclude(const detail::Call& call) const {
  if (call.stream.is_cuda()) {
    return Work(
        std::make_shared<Work::State>(Work::State{health_, detail::gpu::record(call.stream)}));
  }
  health_->check();
  return Work(std::make_shared<Work::State>(Work::State{health_}));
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

Stats Communicator::stats() const { return impl().stats(); }

}  // namespace fp8comm
