// Bad arguments that every call refuses alike.

#include <map>

#include "src/runtime/gpu.hpp"
#include "tests/collectives/gather_check.hpp"

namespace fp8comm::test {
namespace {

using Attempt = std::function<void(const Tensor& from, const Tensor& to)>;

/// Each takes two f32 tensors with a row for each rank. Rank 0 makes them alone.
std::map<std::string, Attempt> calls_of(Communicator& group, Stream stream) {
  const auto row = [](Tensor tensor) {
    tensor.shape[0] = 1;
    return tensor;
  };
  const Recipe recipe;
  return {
      {"all_gather",
       [=, &group](auto& from, auto& to) {
         group.all_gather({ConstTensor(row(from)), to, recipe}, stream);
       }},
      {"all_to_all",
       [=, &group](auto& from, auto& to) {
         group.all_to_all({ConstTensor(from), to, recipe}, stream);
       }},
      {"broadcast",
       [=, &group](auto& from, auto& to) {
         group.broadcast(std::array{BroadcastItem{from}, BroadcastItem{to}}, 0, stream);
       }},
      {"all_reduce",
       [=, &group](auto& from, auto& to) {
         group.all_reduce({from, to, recipe}, ReduceOp::sum, stream);
       }},
      {"reduce",
       [=, &group](auto& from, auto& to) { group.reduce({from, to}, ReduceOp::sum, 0, stream); }},
      {"reduce_scatter",
       [=, &group](auto& from, auto& to) {
         group.reduce_scatter({from, row(to), recipe}, ReduceOp::sum, stream);
       }},
      {"gather", [=, &group](auto& from, auto& to) { group.gather(row(from), to, 0, stream); }},
      {"scatter", [=, &group](auto& from, auto& to) { group.scatter(from, row(to), 0, stream); }},
      {"send_receive",
       [=, &group](auto& from, auto& to) {
         group.send_receive(std::array{SendItem{from, 0}}, std::array{ReceiveItem{to, 0}}, stream);
       }},
      {"concat",
       [=](auto& from, auto& to) {
         concat(std::array{StridedTensor{from.data, from.dtype, from.shape}}, 0, to, stream);
       }},
      {"split",
       [=](auto& from, auto& to) {
         split(StridedTensor{from.data, from.dtype, from.shape}, 0, std::array{to}, stream);
       }},
  };
}

class BadArguments : public OnEachFabric {
 protected:
  /// `spoil` changes a good pair of tensors. Then all ranks gather, which anything sent would
  /// derail.
  static void expect_refusals(const std::string& text,
                              const std::function<void(Tensor&, Tensor&)>& spoil) {
    each_rank([&](Communicator& communicator, Stream stream) {
      const Shape shape{communicator.size(), 64};
      const Buffer input(stream, Bytes(numel(shape) * 4));
      const Buffer output(stream, numel(shape) * 4);
      const Bytes before = output.read();
      for (const auto& [operation, attempt] : calls_of(communicator, stream)) {
        if (communicator.rank() != 0) break;
        Tensor from{input.data(), DType::f32, shape};
        Tensor to{output.data(), DType::f32, shape};
        spoil(from, to);
        const auto call = [&, &call = attempt] { call(from, to); };
        EXPECT_TRUE(throws<InvalidArgument>(text, call)) << operation;
        EXPECT_TRUE(throws<InvalidArgument>(operation + ": ", call));
      }
      EXPECT_TRUE(same(output.read(), before));
      check_gather(pattern_case({20, 64}, communicator), communicator, stream);
    });
  }
};
FP8COMM_ON_EACH_FABRIC(BadArguments);

TEST_P(BadArguments, Null) {
  expect_refusals("is null", [](Tensor& from, Tensor&) { from.data = nullptr; });
  expect_refusals("is null", [](Tensor&, Tensor& to) { to.data = nullptr; });
}

TEST_P(BadArguments, Overlap) {
  expect_refusals("overlaps",
                  [](Tensor& from, Tensor& to) { to.data = static_cast<float*>(from.data) + 1; });
}

TEST_P(BadArguments, ACountThatOverflows) {
  expect_refusals("2^56",
                  [](Tensor& from, Tensor& to) { from.shape[1] = to.shape[1] = INT64_MAX; });
}

TEST_P(BadArguments, TooManyBytes) {
  expect_refusals("the limit is 4398046511104", [](Tensor& from, Tensor& to) {
    from.shape[1] = to.shape[1] = std::int64_t{1} << 50;
    to.data = static_cast<float*>(from.data) + (std::int64_t{1} << 56);
  });
}

TEST_P(BadArguments, TooManyDimensions) {
  expect_refusals("65 dimensions; the limit is 64", [](Tensor& from, Tensor& to) {
    from.shape.resize(65, 1);
    to.shape = from.shape;
  });
}

TEST_P(BadArguments, TheWrongDevice) {
  FP8COMM_NEEDS_GPU();
  const bool cuda = GetParam().cuda;
  const OwnStream other(!cuda);
  const Buffer elsewhere(other, std::size_t{4096});
  detail::synchronize(other);
  const std::string text = cuda ? "is on the host, but the stream is on CUDA device 0"
                                : "is on CUDA device 0, but the stream is on the host";
  expect_refusals(text, [&](Tensor& from, Tensor&) { from.data = elsewhere.data(); });
  expect_refusals(text, [&](Tensor&, Tensor& to) { to.data = elsewhere.data(); });
}

TEST(LocalLimits, PinnedMemoryServesBothDevices) {
  FP8COMM_NEEDS_GPU();
  const auto pinned = detail::gpu::make_pinned(16);
  for (const Stream stream : {Stream::host(), Stream::cuda(0)}) {
    std::fill_n(pinned.get(), 16, std::byte{0});
    fill_empty({pinned.get(), DType::e8m0fnu, {16}}, stream);
    detail::synchronize(stream);
    EXPECT_EQ(pinned.get()[15], std::byte{0xFF});
  }
}

TEST(LocalLimits, AUnitRefusesTheStreamThatDiffersAmongThreads) {
  std::vector<Communicator> ranks = make_thread_communicators(1);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const Stream per_thread = Stream::cuda(0, reinterpret_cast<void*>(2));
  EXPECT_TRUE(throws<InvalidArgument>("cudaStreamPerThread", [&] {
    const fsdp::Unit unit(ranks[0], "unit", {{.name = "w", .shape = {4, 4}}}, {}, per_thread);
  }));
}

TEST(LocalLimits, AUnitThatNoCallCouldGather) {
  std::vector<Communicator> ranks = make_thread_communicators(1);
  const auto refused = [&](const std::string& text, std::size_t count, std::int64_t elements) {
    return throws<InvalidArgument>(text, [&] {
      const fsdp::Unit unit(ranks[0], "unit",
                            std::vector(count, fsdp::Parameter{.name = "w", .shape = {elements}}),
                            {}, Stream::host());
    });
  };
  EXPECT_TRUE(refused("bytes; the limit is 4398046511104", 64, std::int64_t{1} << 56));
  EXPECT_TRUE(refused("1048577 parameters; the limit is 1048576", (1 << 20) + 1, 1));
}

TEST(LocalLimits, ANegativeCudaDeviceIsNotTheHost) {
  EXPECT_TRUE(throws<InvalidArgument>("device is -1", [] { Stream::cuda(-1); }));
}

TEST(LocalLimits, TooManyTensorsOrRanks) {
  const Shape shape{0};
  const std::vector<StridedTensor> inputs((1 << 20) + 1, {nullptr, DType::u8, shape});
  EXPECT_TRUE(throws<InvalidArgument>("concat: there are 1048577 tensors; the limit is 1048576",
                                      [&] { concat_shape(inputs, 0); }));
  EXPECT_TRUE(throws<InvalidArgument>("size is 1025; it takes 1 to 1024",
                                      [] { make_thread_communicators(1025); }));
}

}  // namespace
}  // namespace fp8comm::test
