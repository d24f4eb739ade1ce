#pragma once

#include <array>
#include <atomic>

#include "tests/support/buffer.hpp"

namespace fp8comm::test {

/// Counts what is held, and fails its allocation number `failing`, from 1.
class CountingAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes, Stream stream) override {
    if (++calls == failing) throw OutOfMemory("none left");
    held += bytes;
    return detail::default_allocator()->allocate(bytes, stream);
  }

  void deallocate(void* data, std::size_t bytes, Stream stream) noexcept override {
    held -= bytes;
    detail::default_allocator()->deallocate(data, bytes, stream);
  }

  std::atomic<int> calls = 0;
  std::atomic<int> failing = 0;
  std::atomic<std::size_t> held = 0;
};

/// One small call of each kind, on tensors of ones.
class Workload {
 public:
  static constexpr int kCalls = 9;

  Workload(Communicator& communicator, Stream stream, std::int64_t rows_a_rank = 1)
      : communicator_(communicator),
        stream_(stream),
        whole_{communicator.size() * rows_a_rank, 256},
        input_(stream, oracle::store(Floats(numel(whole_), 1), DType::f32)),
        output_(stream, numel(whole_) * sizeof(float)),
        unit_(communicator, "unit", {{.name = "w", .shape = whole_}}, {Recipe{Scaling::tensor}},
              stream) {}

  Work call(int number) {
    return call(number, Recipe{number % 2 == 0 ? Scaling::block : Scaling::tensor});
  }

  Work call(int number, const Recipe& recipe) {
    const Tensor in{input_.data(), DType::f32, whole_};
    const Tensor out{output_.data(), DType::f32, whole_};
    const Shape shard{whole_[0] / communicator_.size(), whole_[1]};
    switch (number % kCalls) {
      case 0:
        return communicator_.all_to_all({ConstTensor(in), out, recipe}, stream_);
      case 1:
        return communicator_.all_gather({ConstTensor{in.data, in.dtype, shard}, out, recipe},
                                        stream_);
      case 2:
        return communicator_.broadcast({out, recipe}, 0, stream_);
      case 3:
        return communicator_.reduce_scatter({in, {out.data, out.dtype, shard}, recipe},
                                            ReduceOp::avg, stream_);
      case 4:
        return communicator_.all_reduce({in, out}, ReduceOp::max, stream_);
      case 5:
        return communicator_.all_reduce({in, out, recipe}, ReduceOp::avg, stream_);
      case 6:
        return communicator_.barrier(stream_);
      case 7:
        unit_.unshard(stream_);
        unit_.reshard();
        return {};
      default:
        return unit_.reduce_gradients(std::array{std::optional<ConstTensor>(in)}, {}, stream_);
    }
  }

  /// Every call leaves the output all ones, up to a scale's rounding.
  void check() const {
    const Bytes rounded = oracle::store(oracle::load(output_.read(), DType::f32), DType::bf16);
    EXPECT_TRUE(same(rounded, oracle::store(Floats(numel(whole_), 1), DType::bf16)));
  }

 private:
  Communicator& communicator_;
  Stream stream_;
  Shape whole_;
  Buffer input_;
  Buffer output_;
  fsdp::Unit unit_;
};

}  // namespace fp8comm::test
