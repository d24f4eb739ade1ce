#include <numeric>

#include "tests/collectives/gather_check.hpp"

namespace fp8comm::test {
namespace {

class Moves : public OnEachFabric {};
FP8COMM_ON_EACH_FABRIC(Moves);

/// Runs through every byte, and differs for each pair of ranks.
Bytes message(int from, int to, std::int64_t count) {
  Bytes bytes(count);
  std::iota(bytes.begin(), bytes.end(), 16 * from + to);
  return bytes;
}

void append(Bytes& bytes, const Bytes& more) {
  bytes.insert(bytes.end(), more.begin(), more.end());
}

TEST_P(Moves, EveryByteOfEveryEightBitDtype) {
  each_rank([](Communicator& communicator, Stream stream) {
    const int rank = communicator.rank();
    const int size = communicator.size();
    int turn = 0;
    for (const DType dtype : kByteTypes) {
      SCOPED_TRACE(name(dtype));
      const int root = ++turn % size;
      const auto length = [&](int from, int to) {
        return (from + to + turn) % 3 == 0 ? 0 : 256 + from + to;
      };
      const auto tensor = [&](const Buffer& buffer) {
        return Tensor{buffer.data(), dtype, {buffer.size()}};
      };
      AllToAllItem item;
      Bytes out;
      Bytes in;
      for (int peer = 0; peer < size; ++peer) {
        item.input_sizes.push_back(length(rank, peer));
        append(out, message(rank, peer, length(rank, peer)));
        append(in, message(peer, rank, length(peer, rank)));
      }
      item.output_sizes = item.input_sizes;
      const Buffer sent(stream, out, 1);
      const Buffer exchanged(stream, in.size(), 3);
      item.input = tensor(sent);
      item.output = tensor(exchanged);
      communicator.all_to_all(item, stream);
      EXPECT_TRUE(same(exchanged.read(), in)) << "all_to_all";

      const Buffer shard(stream, message(rank, root, length(rank, root)), 5);
      const Buffer gathered(stream, rank == root ? in.size() : 0, 7);
      communicator.gather(tensor(shard), tensor(gathered), root, stream, item.output_sizes);
      EXPECT_TRUE(same(gathered.read(), rank == root ? in : Bytes{})) << "gather";
      communicator.scatter(tensor(sent), tensor(shard), root, stream, item.input_sizes);
      EXPECT_TRUE(same(shard.read(), message(root, rank, length(root, rank)))) << "scatter";

      const Buffer spread(stream, message(rank, 0, 257), 1);
      communicator.broadcast(BroadcastItem{tensor(spread)}, root, stream);
      EXPECT_TRUE(same(spread.read(), message(root, 0, 257))) << "broadcast";

      const Buffer passed(stream, 257, 1);
      const Buffer own(stream, message(rank, 1, 257));
      const SendItem forth{tensor(own), (rank + 1) % size};
      const ReceiveItem back{tensor(passed), (rank + size - 1) % size};
      communicator.send_receive({&forth, 1}, {&back, 1}, stream);
      EXPECT_TRUE(same(passed.read(), message(back.from, 1, 257))) << "send_receive";
    }
  });
}

TEST_P(Moves, TransfersMatchInOrderHoweverTheyAreGrouped) {
  if (GetParam().size() == 1) GTEST_SKIP() << "it takes two ranks";
  each_rank([](Communicator& communicator, Stream stream) {
    const std::array contents = {message(0, 0, 5'000'000), message(0, 1, 3)};
    const bool sends = communicator.rank() == 0;
    if (communicator.rank() < 2) {
      const Buffer large(stream, sends ? contents[0] : Bytes(contents[0].size()));
      const Buffer small(stream, sends ? contents[1] : Bytes(contents[1].size()));
      const Tensor first{large.data(), DType::f32, {large.size() / 4}};
      const Tensor second{small.data(), DType::e8m0fnu, {small.size()}};
      if (sends) {
        communicator.send(first, 1, stream);
        communicator.send(second, 1, stream);
      } else {
        const std::array receives = {ReceiveItem{first, 0}, ReceiveItem{second, 0}};
        communicator.send_receive({}, receives, stream);
      }
      EXPECT_TRUE(same(large.read(), contents[0]));
      EXPECT_TRUE(same(small.read(), contents[1]));
    }
    // Calls of only some ranks must not upset the numbering of collectives.
    check_gather(pattern_case({8, 16}, communicator), communicator, stream);
  });
}

TEST_P(Moves, BroadcastsOfRandomLists) {
  const auto body = [](Communicator& communicator, Stream stream) {
    for (int seed = 0; seed < 10; ++seed) {
      Sampler sampler(seed);
      const int root = seed % communicator.size();
      std::vector<Buffer> buffers;
      std::vector<Bytes> expected;
      std::vector<BroadcastItem> items(3);
      const auto add = [&](const Bytes& sent, const Bytes& received) {
        expected.push_back(communicator.rank() == root ? sent : received);
        return buffers
            .emplace_back(stream, communicator.rank() == root ? sent : Bytes(sent.size(), 1), 4)
            .data();
      };
      for (BroadcastItem& item : items) {
        const Recipe recipe = sampler.recipe();
        const Shape shape = sampler.shape(recipe.scaling == Scaling::tile ? 2 : 0, 50'000);
        const DType dtype = sampler.pick(kWideTypes);
        const Floats values = sampler.values(numel(shape), dtype);
        const Bytes exact = oracle::store(values, dtype);
        const Quantized quantized = oracle::quantize(values, shape, recipe);
        if (sampler.below(3) == 0 && !is_narrow(recipe)) {
          std::byte* codes = add(quantized.codes, quantized.codes);
          item.tensor = ScaledTensor{codes, add(quantized.scales, quantized.scales), shape, recipe};
          continue;
        }
        if (sampler.below(3) > 0) item.recipe = recipe;
        item.tensor = Tensor{
            add(exact, item.recipe ? oracle::dequantize(quantized, shape, recipe, dtype) : exact),
            dtype, shape};
      }
      communicator.broadcast(items, root, stream).wait();
      for (std::size_t i = 0; i < buffers.size(); ++i)
        EXPECT_TRUE(same(buffers[i].read(), expected[i])) << seed;
    }
  };
  each_rank(body, kSmallChunk);
}

/// One item of an all-to-all, whose slices every rank can draw again.
class Routing {
 public:
  Routing(int seed, bool even, const Communicator& communicator, Stream stream) {
    Sampler sampler(seed);
    const Recipe recipe = sampler.recipe();
    const auto form = static_cast<Form>(
        sampler.below(recipe.scaling == Scaling::tensor || is_narrow(recipe) ? 2 : 5));
    const bool scaled_in = form == Form::dequantize || form == Form::scaled;
    const bool scaled_out = form == Form::quantize || form == Form::scaled;
    const std::int64_t columns = sampler.pick(std::array{1, 33, 128, 300});
    const std::int64_t step =
        recipe.scaling == Scaling::tile && (scaled_in || scaled_out) ? 128 : 47;
    Quantized in;
    std::int64_t rows_in = 0;
    std::int64_t rows_out = 0;
    for (int peer = 0; peer < 2 * communicator.size(); ++peer) {
      const bool sends = peer < communicator.size();
      const int from = sends ? communicator.rank() : peer - communicator.size();
      Sampler pair(seed * 10'000 + from * 100 + (sends ? peer : communicator.rank()));
      const Shape shape{step * (even ? 2 : pair.below(3)), columns};
      const Floats values = pair.values(numel(shape), DType::bf16);
      const Quantized quantized = oracle::quantize(values, shape, recipe);
      (sends ? rows_in : rows_out) += shape[0];
      if (!even) (sends ? item.input_sizes : item.output_sizes).push_back(shape[0]);
      Quantized& end = sends ? in : expected_;
      if (sends ? scaled_in : scaled_out) {
        append(end.codes, quantized.codes);
        append(end.scales, quantized.scales);
      } else {
        append(end.codes, sends || form == Form::bytes
                              ? oracle::store(values, DType::bf16)
                              : oracle::dequantize(quantized, shape, recipe, DType::bf16));
      }
    }
    for (const Bytes* bytes : {&in.codes, &in.scales}) buffers_.emplace_back(stream, *bytes, 4);
    for (const Bytes* bytes : {&expected_.codes, &expected_.scales})
      buffers_.emplace_back(stream, bytes->size(), 8);
    item.input = ConstTensor{buffers_[0].data(), DType::bf16, {rows_in, columns}};
    item.output = Tensor{buffers_[2].data(), DType::bf16, {rows_out, columns}};
    if (scaled_in)
      item.input =
          ConstScaledTensor{buffers_[0].data(), buffers_[1].data(), {rows_in, columns}, recipe};
    if (scaled_out)
      item.output =
          ScaledTensor{buffers_[2].data(), buffers_[3].data(), {rows_out, columns}, recipe};
    if (form == Form::round_trip) item.recipe = recipe;
  }

  void check() const {
    EXPECT_TRUE(same(buffers_[2].read(), expected_.codes));
    EXPECT_TRUE(same(buffers_[3].read(), expected_.scales));
  }

  AllToAllItem item;

 private:
  Quantized expected_;
  std::vector<Buffer> buffers_;
};

TEST_P(Moves, AllToAllsOfRandomLists) {
  const auto body = [](Communicator& communicator, Stream stream) {
    for (int call = 0; call < 12; ++call) {
      SCOPED_TRACE(call);
      std::vector<Routing> routings;
      std::vector<AllToAllItem> items;
      for (int i = 0; i <= call % 3; ++i)
        items.push_back(
            routings.emplace_back(3 * call + i, call % 4 == 0, communicator, stream).item);
      communicator.all_to_all(items, stream).wait();
      for (const Routing& routing : routings) routing.check();
    }
  };
  each_rank(body, kSmallChunk);
}

TEST_P(Moves, OneScaleGoesToEveryoneButCannotBeJoined) {
  if (GetParam().size() == 1) GTEST_SKIP() << "it takes two ranks to cut a group";
  each_rank([](Communicator& communicator, Stream stream) {
    const std::int64_t size = communicator.size();
    const Buffer ones(stream, Bytes(size, 0x38));
    const Buffer scale(stream,
                       oracle::store({static_cast<float>(communicator.rank())}, DType::f32));
    const Buffer output(stream, 4 * size + 4);
    AllToAllItem item;
    item.input = ConstScaledTensor{ones.data(), scale.data(), {size}, {Scaling::tensor}};
    item.output = ScaledTensor{output.data(), output.data() + 4 * size, {size}, {Scaling::tensor}};
    EXPECT_TRUE(
        throws<InvalidArgument>("do not line up", [&] { communicator.all_to_all(item, stream); }));
    item.output = Tensor{output.data(), DType::f32, {size}};
    communicator.all_to_all(item, stream);
    const Floats values = oracle::load(output.read(), DType::f32);
    for (int rank = 0; rank < size; ++rank) EXPECT_EQ(values[rank], rank);

    std::get<ConstScaledTensor>(item.input).recipe.scaling = Scaling::block;
    EXPECT_TRUE(
        throws<InvalidArgument>("the slices cut", [&] { communicator.all_to_all(item, stream); }));
  });
}

TEST_P(Moves, SlicesOfOtherLengthsInMessagesOfOneLengthAreCaught) {
  if (GetParam().size() == 1) GTEST_SKIP() << "it takes two ranks to disagree";
  each_new_rank({}, [](Communicator& communicator, Stream stream) {
    const Shape shape{(communicator.rank() == 0 ? 100 : 110) * communicator.size()};
    const Buffer input(stream, Bytes(4 * shape[0]));
    const Buffer output(stream, input.size());
    AllToAllItem item{.recipe = Recipe{}};
    item.input = ConstTensor{input.data(), DType::f32, shape};
    item.output = Tensor{output.data(), DType::f32, shape};
    EXPECT_TRUE(throws<Mismatch>("differ in a shape",
                                 [&] { communicator.all_to_all(item, stream).wait(); }));
    barrier();
  });
}

TEST_P(Moves, BadRanksAreRefused) {
  each_rank([](Communicator& communicator, Stream stream) {
    const Buffer memory(stream, 4);
    const Tensor tensor{memory.data(), DType::u8, {4}};
    EXPECT_TRUE(
        throws<InvalidArgument>("to is 99", [&] { communicator.send(tensor, 99, stream); }));
    EXPECT_TRUE(
        throws<InvalidArgument>("from is -1", [&] { communicator.receive(tensor, -1, stream); }));
    EXPECT_TRUE(throws<InvalidArgument>(
        "to itself", [&] { communicator.send(tensor, communicator.rank(), stream); }));
    EXPECT_TRUE(throws<InvalidArgument>("gather: root is 99",
                                        [&] { communicator.gather(tensor, tensor, 99, stream); }));
    EXPECT_TRUE(throws<InvalidArgument>("broadcast: root is 99", [&] {
      communicator.broadcast(BroadcastItem{tensor}, 99, stream);
    }));
  });
}

}  // namespace
}  // namespace fp8comm::test
