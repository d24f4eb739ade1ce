#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <numeric>
#include <sstream>

#include "tests/collectives/reduce_check.hpp"

namespace fp8comm::test {
namespace {

using enum ReduceOp;

class PlainReductions : public OnEachFabric {};
FP8COMM_ON_EACH_FABRIC(PlainReductions);

template <class Value>
Value fold(ReduceOp op, Value a, Value b) {
  if (std::isnan(a) || std::isnan(b)) return a + b;
  if constexpr (std::is_integral_v<Value>) {
    if (op >= bit_and) return op == bit_and ? a & b : op == bit_or ? a | b : a ^ b;
  }
  return op == min ? std::min(a, b) : op == max ? std::max(a, b) : op == prod ? a * b : a + b;
}

Floats reduce_in_f32(const ReduceCase& c, ReduceOp op) {
  Floats total = c.inputs[0];
  for (std::size_t i = 0; i < total.size(); ++i) {
    for (std::size_t rank = 1; rank < c.inputs.size(); ++rank)
      total[i] = fold(op, total[i], c.inputs[rank][i]);
    if (op == avg) total[i] /= static_cast<float>(c.inputs.size());
  }
  return total;
}

TEST_P(PlainReductions, EveryPairOfFp8CodesIsRoundedOnce) {
  each_rank([](Communicator& communicator, Stream stream) {
    std::vector<ReduceCase> cases;
    for (const DType dtype : {DType::e4m3fn, DType::e5m2, DType::e4m3fnuz, DType::e5m2fnuz}) {
      cases.push_back(reduce_case(communicator, {1 << 16}, {}, [&](int rank) {
        Bytes codes(1 << 16);
        for (int i = 0; i < 1 << 16; ++i) codes[i] = rank == 1 ? i >> 8 : i * (rank + 1);
        return oracle::load(codes, dtype);
      }));
      cases.back().input = cases.back().output = dtype;
    }
    for (const ReduceOp op : {sum, avg, min, max}) {
      const std::vector<Floats> results =
          run_reductions(cases, Kind::all, op, communicator, stream);
      for (std::size_t i = 0; i < cases.size(); ++i) {
        const DType dtype = cases[i].input;
        EXPECT_TRUE(same(oracle::store(results[i], dtype),
                         oracle::store(reduce_in_f32(cases[i], op), dtype)))
            << name(op) << " of " << name(dtype);
      }
    }
  });
}

TEST_P(PlainReductions, SixteenAndOnesAreNotSummedHopByHop) {
  each_rank([](Communicator& communicator, Stream stream) {
    constexpr std::array kExpected = {16, 16, 18, 20, 20, 20, 22, 24};
    ReduceCase c = reduce_case(communicator, {1}, {},
                               [](int rank) { return Floats{rank == 0 ? 16.0F : 1.0F}; });
    c.input = c.output = DType::e4m3fn;
    EXPECT_EQ(run_reduction(c, Kind::all, sum, communicator, stream)[0],
              kExpected.at(communicator.size() - 1));
  });
}

TEST_P(PlainReductions, WideFloatsAverage) {
  each_rank([](Communicator& communicator, Stream stream) {
    const int size = communicator.size();
    for (const DType dtype : kWideTypes) {
      // Rank r holds 1 + 2r, 2 + 2r and so on.
      ReduceCase c = reduce_case(communicator, {2 * size}, {}, [&](int rank) {
        Floats values(2 * size);
        std::iota(values.begin(), values.end(), static_cast<float>(1 + 2 * rank));
        return values;
      });
      c.input = c.output = dtype;
      const Floats result = run_reduction(c, Kind::scatter, avg, communicator, stream);
      // NCCL multiplies each term by a third, rounded.
      const double slack = size == 3 ? 0.1 : 0;
      EXPECT_NEAR(result[0], size + 2 * communicator.rank(), slack);
      EXPECT_NEAR(result[1], size + 2 * communicator.rank() + 1, slack);
    }
  });
}

TEST_P(PlainReductions, WideFloatsKeepTheirNansBesideAQuantizedItem) {
  each_rank(
      [](Communicator& communicator, Stream stream) {
        ReduceCase c = reduce_case(communicator, {40'000}, {}, [](int) { return pattern(40'000); });
        c.inputs.back()[3] = NAN;
        for (const ReduceOp op : {sum, min, max}) {
          std::vector cases = {c};
          if (op == sum)
            cases.push_back(
                reduce_case(communicator, {1}, Recipe{}, [](int) { return Floats{7}; }));
          const std::vector<Floats> results =
              run_reductions(cases, Kind::root, op, communicator, stream);
          if (results[0].empty()) continue;
          EXPECT_TRUE(same(oracle::store(results[0], c.output),
                           oracle::store(reduce_in_f32(c, op), c.output)))
              << name(op);
          if (op == sum) {
            EXPECT_EQ(results[1][0], 7 * communicator.size());
          }
        }
      },
      kSmallChunk);
}

TEST_P(PlainReductions, WideFloatsShareTheTwoMessagesOfAQuantizedAllReduce) {
  each_rank([](Communicator& communicator, Stream stream) {
    std::vector cases = {
        reduce_case(communicator, {3, 128}, Recipe{}, [](int) { return Floats(384, 7); })};
    for (const DType dtype : kWideTypes) {
      cases.push_back(
          reduce_case(communicator, {301}, {}, [](int rank) { return Sampler(rank).normal(301); }));
      cases.back().input = cases.back().output = dtype;
      for (Floats& input : cases.back().inputs)
        input = oracle::load(oracle::store(input, dtype), dtype);
    }
    const std::uint64_t before = communicator.stats().collectives;
    const std::vector<Floats> results = run_reductions(cases, Kind::all, sum, communicator, stream);
    EXPECT_EQ(communicator.stats().collectives - before, communicator.size() > 1 ? 2 : 0);
    EXPECT_EQ(results[0], Floats(384, 7 * communicator.size()));
    for (std::size_t i = 1; i < cases.size(); ++i) {
      EXPECT_TRUE(same(oracle::store(results[i], cases[i].output),
                       oracle::store(reduce_in_f32(cases[i], sum), cases[i].output)));
    }
  });
}

template <class Value>
void check_native_type(DType dtype, std::initializer_list<ReduceOp> ops, Communicator& communicator,
                       Stream stream) {
  constexpr std::int64_t kCount = 301;
  const auto value = [](int rank, std::int64_t i) {
    return static_cast<Value>((i * (rank + 3)) % 13 - 6);
  };
  for (const ReduceOp op : ops) {
    Bytes own(kCount * sizeof(Value));
    Bytes expected(own.size());
    for (std::int64_t i = 0; i < kCount; ++i) {
      Value total = value(0, i);
      for (int rank = 1; rank < communicator.size(); ++rank)
        total = fold(op, total, value(rank, i));
      const Value mine = value(communicator.rank(), i);
      std::memcpy(&own[i * sizeof mine], &mine, sizeof mine);
      std::memcpy(&expected[i * sizeof total], &total, sizeof total);
    }
    const Buffer buffer(stream, own, sizeof(Value));
    ReduceItem item;
    item.input = item.output = Tensor{buffer.data(), dtype, {kCount}};
    communicator.all_reduce(item, op, stream);
    EXPECT_TRUE(same(buffer.read(), expected)) << name(op) << " of " << name(dtype);
  }
}

TEST_P(PlainReductions, IntegersAndDoubles) {
  each_rank([](Communicator& communicator, Stream stream) {
    const auto ops = {sum, min, max, prod, bit_and, bit_or, bit_xor};
    check_native_type<std::uint8_t>(DType::u8, ops, communicator, stream);
    check_native_type<std::int8_t>(DType::i8, {sum, min}, communicator, stream);
    check_native_type<std::int32_t>(DType::i32, {prod, max}, communicator, stream);
    check_native_type<std::int64_t>(DType::i64, {sum, bit_xor}, communicator, stream);
    check_native_type<double>(DType::f64, {sum, min, prod}, communicator, stream);
  });
}

/// The operations that the library takes for `dtype`, as the manual lists them.
std::string accepted(DType dtype) {
  Communicator communicator = std::move(make_thread_communicators(1)[0]);
  std::string list;
  for (int i = 0; i <= static_cast<int>(bit_xor); ++i) {
    const auto op = static_cast<ReduceOp>(i);
    std::int64_t zero = 0;
    ReduceItem item;
    item.input = item.output = Tensor{&zero, dtype, {1}};
    const std::string refusal =
        std::string(name(op)).append(" of ").append(name(dtype)).append(" has no meaning");
    if (throws<InvalidArgument>(refusal,
                                [&] { communicator.all_reduce(item, op, Stream::host()); }))
      continue;
    list.append(list.empty() ? "" : ", ").append(name(op));
  }
  return list.empty() ? "refused" : list;
}

TEST(LocalWireTable, TheManualListsWhatEachDtypeTakes) {
  std::stringstream manual;
  manual << std::ifstream(FP8COMM_DOCS "/collectives.md").rdbuf();
  for (int i = 0; i <= static_cast<int>(DType::f64); ++i) {
    const auto dtype = static_cast<DType>(i);
    const std::size_t at = manual.str().find(std::string("`").append(name(dtype)).append("`"));
    ASSERT_NE(at, std::string::npos) << name(dtype);
    const std::string row = manual.str().substr(at, manual.str().find('\n', at) - at);
    EXPECT_NE(row.find("| bytes | " + accepted(dtype) + " |"), std::string::npos) << row;
  }
}

}  // namespace
}  // namespace fp8comm::test
