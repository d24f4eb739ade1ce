#include "src/collectives/gatherer.hpp"
#include "src/collectives/moves.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/launch.hpp"

namespace fp8comm {

Work Communicator::broadcast(std::span<const BroadcastItem> items, int root, Stream stream) {
  using namespace detail;
  constexpr std::string_view kName = "broadcast";
  Impl& communicator = impl();
  const Options& options = communicator.options();
  require_rank(root, size(), kName, "root");

  Gather gather{.root = root};
  HeaderMaker header(hash_of(*options.chunk_bytes, root));
  std::size_t original = 0;
  TensorChecker checker(kName, stream);
  checker.check_items(items.size(), [&](std::size_t i) {
    const Output& tensor = items[i].tensor;
    const Shape& shape = shape_of(tensor);
    const Input input = std::visit([](const auto& end) { return Input(end); }, tensor);
    const Encoding encoding =
        choose_encoding(input, tensor, items[i].recipe, "the tensor", "the tensor");
    checker.add_either(tensor, TensorChecker::kWrite, "tensor");
    static_cast<Encoding&>(
        gather.shardings.emplace_back(give_to_root(extent_of(shape), root, size()))) = encoding;
    const End& end = gather.shards.emplace_back(end_of(tensor));
    header.add(encoding, shape, {});
    original += numel(shape) * original_width(end, end);
  });
  gather.wholes = gather.shards;
  gather.header = header.header();
  const bool direct = items.size() == 1 && !gather.header;
  const Gatherer gatherer(
      communicator, kName, stream, gather,
      direct || size() == 1
          ? GatherPlan{}
          : plan_gather(gather.shardings, size(), *options.chunk_bytes, gather.header.has_value()));

  const auto sign = [&](Signature& signature) {
    signature.set_root(root);
    for (std::size_t i = 0; i < items.size(); ++i)
      signature.add(gather.shardings[i], shape_of(items[i].tensor));
  };
  const auto body = [&](const Call& call, std::byte* workspace) {
    if (direct) {
      wait_for(
          communicator.broadcast_bytes(call, mutable_bytes(gather.shards[0].data), original, root));
    } else {
      gatherer.run(call, workspace);
    }
    if (rank() == root) return communicator.count_original(original);
    for (const BroadcastItem& item : items)
      write_empty_scales(item.tensor, stream, *options.allocator);
  };
  return communicator.run(kName, stream, gatherer.workspace_bytes(), sign, body);
}

}  // namespace fp8comm
