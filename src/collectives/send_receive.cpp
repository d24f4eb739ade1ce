#include <algorithm>

#include "src/collectives/communicator_impl.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/launch.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm {

Work Communicator::send_receive(std::span<const SendItem> sends,
                                std::span<const ReceiveItem> receives, Stream stream) {
  using namespace detail;
  constexpr std::string_view kName = "send_receive";
  for (const SendItem& item : sends) require_rank(item.to, size(), kName, "to");
  for (const ReceiveItem& item : receives) require_rank(item.from, size(), kName, "from");

  std::vector<PeerBuffer> out;
  std::vector<PeerBuffer> in;
  TensorChecker checker(kName, stream);
  checker.check_items(sends.size() + receives.size(), [&](std::size_t i) {
    const bool sending = i < sends.size();
    const ConstTensor tensor = sending ? sends[i].tensor : receives[i - sends.size()].tensor;
    checker.add(tensor, sending ? TensorChecker::kRead : TensorChecker::kWrite, "tensor");
    const std::size_t bytes = numel(tensor.shape) * size_of(tensor.dtype);
    if (bytes == 0) return;
    (sending ? out : in)
        .push_back({mutable_bytes(tensor.data), bytes,
                    sending ? sends[i].to : receives[i - sends.size()].from});
  });

  const auto take_own = [&](std::vector<PeerBuffer>& parcels) {
    const auto own = std::ranges::stable_partition(
        parcels, [&](const PeerBuffer& parcel) { return parcel.peer != rank(); });
    std::vector<PeerBuffer> taken(own.begin(), own.end());
    parcels.erase(own.begin(), own.end());
    return taken;
  };
  const std::vector<PeerBuffer> to_self = take_own(out);
  const std::vector<PeerBuffer> from_self = take_own(in);
  FP8COMM_REQUIRE(
      std::ranges::equal(to_self, from_self, {}, &PeerBuffer::bytes, &PeerBuffer::bytes),
      "{}: what rank {} sends to itself, it must receive in the same call and with the same sizes",
      kName, rank());

  Impl& communicator = impl();
  return communicator.run_among_peers(kName, stream, [&](const Call& call, std::byte*) {
    for (std::size_t i = 0; i < to_self.size(); ++i)
      copy_bytes(from_self[i].data, to_self[i].data, to_self[i].bytes, stream);
    wait_for(communicator.transfer(call, out, in));
    for (const PeerBuffer& parcel : out) communicator.count_original(parcel.bytes);
  });
}

Work Communicator::send(const ConstTensor& tensor, int to, Stream stream) {
  const SendItem item{tensor, to};
  return send_receive({&item, 1}, {}, stream);
}

Work Communicator::receive(const Tensor& tensor, int from, Stream stream) {
  const ReceiveItem item{tensor, from};
  return send_receive({}, {&item, 1}, stream);
}

}  // namespace fp8comm
