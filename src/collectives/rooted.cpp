// Gather and scatter, which are each other's inverse.

#include "src/collectives/communicator_impl.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/launch.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm {
namespace detail {
namespace {

struct Rooted {
  std::string_view name;
  bool gathers;
  ConstTensor shard;
  ConstTensor whole;
  int root;
  std::span<const std::int64_t> sizes;
};

/// Each rank's part of the whole, in elements. All are empty but at the root.
std::vector<std::size_t> check(const Rooted& call, int rank, int size, Stream stream) {
  require_rank(call.root, size, call.name, "root");
  std::vector<std::size_t> offsets(size + 1);
  TensorChecker checker(call.name, stream);
  checker.check_one([&] {
    FP8COMM_REQUIRE(!call.shard.shape.empty(), "the shard has no dimensions; give it shape [1]");
    checker.add(call.shard, call.gathers ? TensorChecker::kRead : TensorChecker::kWrite, "shard");
    if (rank != call.root) return;
    offsets = divide(call.whole.shape, 0, call.sizes, size, {"the whole"}).byte_offsets(1);
    const Shape expected = shard_shape(call.whole.shape, 0, call.sizes, rank, size);
    FP8COMM_REQUIRE(call.shard.shape == expected && call.shard.dtype == call.whole.dtype,
                    "the shard is {} {}, but the root's part of the whole is {} {}",
                    name(call.shard.dtype), describe(call.shard.shape), name(call.whole.dtype),
                    describe(expected));
    checker.add(call.whole, call.gathers ? TensorChecker::kWrite : TensorChecker::kRead, "whole");
  });
  return offsets;
}

Work run(Communicator::Impl& communicator, const Rooted& rooted, Stream stream) {
  const int rank = communicator.transport().rank();
  const int size = communicator.transport().size();
  std::vector<std::size_t> whole = check(rooted, rank, size, stream);
  std::vector<std::size_t> shard(rooted.root + 1, 0);
  shard.resize(size + 1, numel(rooted.shard.shape));
  std::vector<std::size_t>& out = rooted.gathers ? shard : whole;
  std::vector<std::size_t>& in = rooted.gathers ? whole : shard;

  const auto sign = [&](Signature& signature) {
    signature.set_root(rooted.root);
    signature.add({Source::bytes, {}, rooted.shard.dtype},
                  std::span(rooted.shard.shape).subspan(1));
    signature.add_pairs(out, in);
  };
  const auto body = [&](const Call& call, std::byte*) {
    for (int i = 0; i <= size; ++i) {
      out[i] *= size_of(rooted.shard.dtype);
      in[i] *= size_of(rooted.shard.dtype);
    }
    wait_for(communicator.exchange(
        call, mutable_bytes((rooted.gathers ? rooted.shard : rooted.whole).data), out,
        mutable_bytes((rooted.gathers ? rooted.whole : rooted.shard).data), in));
    communicator.count_original(out.back() - (out[rank + 1] - out[rank]));
  };
  return communicator.run(rooted.name, stream, 0, sign, body);
}

}  // namespace
}  // namespace detail

Work Communicator::gather(const ConstTensor& shard, const Tensor& whole, int root, Stream stream,
                          std::span<const std::int64_t> sizes) {
  return detail::run(impl(), {"gather", true, shard, whole, root, sizes}, stream);
}

Work Communicator::scatter(const ConstTensor& whole, const Tensor& shard, int root, Stream stream,
                           std::span<const std::int64_t> sizes) {
  return detail::run(impl(), {"scatter", false, shard, whole, root, sizes}, stream);
}

}  // namespace fp8comm
