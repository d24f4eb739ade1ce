#include "src/bridge/communicator.hpp"

#include "src/collectives/all_gather.hpp"
#include "src/collectives/maximum.hpp"
#include "src/fsdp/traffic.hpp"

namespace fp8comm::bridge {

const Options& options_of(const Communicator& communicator) {
  return Communicator::Impl::of(communicator).options();
}

void connect_links(Communicator& communicator, Stream stream) {
  Communicator::Impl::of(communicator).connect_ahead(stream);
}

void count_unquantized(Communicator& communicator, std::size_t bytes, bool scatters) {
  Communicator::Impl::of(communicator).counters().add_unquantized(bytes, scatters);
}

void count_fallbacks(Communicator& communicator, std::string_view reason, std::size_t tensors) {
  Communicator::Impl::of(communicator).counters().add_fallbacks(reason, tensors);
}

void all_reduce_max(Communicator& communicator, std::span<std::int32_t> values, Stream stream) {
  detail::take_maximum(Communicator::Impl::of(communicator), "all_reduce", values, stream);
}

Work all_gather_with_amax(Communicator& communicator, const GatherItem& item, float* amax,
                          Stream stream) {
  return detail::all_gather(Communicator::Impl::of(communicator), {&item, 1}, stream, amax);
}

std::size_t all_reduce_bytes(std::span<const Payload> tensors, int ranks, const Recipe& recipe) {
  return detail::all_reduce_bytes(tensors, ranks, recipe);
}

}  // namespace fp8comm::bridge
