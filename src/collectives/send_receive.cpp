#include <algorithm>

#include "src/communicator/group.hpp"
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

  const auto take_own = [&](std::vector<PeerBuffer>& buffers) {
    const auto own = std::ranges::stable_partition(
        buffers, [&](const PeerBuffer& buffer) { return buffer.peer != rank(); });
    std::vector<PeerBuffer> taken(own.begin(), own.end());
    buffers.erase(own.begin(), own.end());
    return taken;
  };
  const std::vector<PeerBuffer> to_self = take_own(out);
  const std::vector<PeerBuffer> from_self = take_own(in);
  FP8COMM_REQUIRE(
      std::ranges::equal(to_self, from_self, {}, &PeerBuffer::bytes, &PeerBuffer::bytes),
      "{}: what rank {} sends to itself, it must receive in the same call and with the same sizes",
      kName, rank());

  Impl& communicator = impl();
  return communicator.run_point_to_point(kName, stream, [&](const Call& call) {
    for (std::size_t i = 0; i < to_self.size(); ++i)
      copy_bytes(from_self[i].data, to_self[i].data, to_self[i].bytes, stream);
    if (out.empty() && in.empty()) return;
    Traffic traffic;
    for (const PeerBuffer& buffer : out)
      traffic.add(buffer.bytes, node_of(buffer.peer) != node_of(rank()));
    communicator.begin_transfer(call, Link::transport, traffic);
    const gpu::ProfilerRange range("wire");
    wait_for(communicator.transport().transfer(call, out, in));
    communicator.counters().add_original(traffic.wire_bytes);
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
