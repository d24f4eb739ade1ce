#include "tests/support/samples.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "src/runtime/arguments.hpp"

namespace fp8comm::test {

Floats pattern(std::int64_t count) {
  Floats values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(i % 15 - 7);
  return values;
}

std::string describe(const Shape& shape, const Recipe& recipe) {
  return detail::describe(shape) + " " + std::string(name(recipe.scaling)) + " " +
         std::string(name(recipe.dtype)) + (recipe.pow2 ? " pow2" : "");
}

std::int64_t Sampler::below(std::int64_t bound) {
  return static_cast<std::int64_t>(engine_() % bound);
}

Recipe Sampler::recipe() { return {pick(kScalings), pick(kCodeTypes), below(4) == 0}; }

Shape Sampler::shape(int fewest_dims, std::int64_t most_elements) {
  constexpr std::array kLengths = {1,   2,   3,   5,   15,  16,  17,  31,  32,  33,   64,  65,
                                   127, 128, 129, 200, 256, 257, 384, 640, 896, 4097, 8320};
  Shape shape(fewest_dims + below(5 - fewest_dims));
  std::int64_t room = most_elements;
  for (std::int64_t& length : std::views::reverse(shape)) {
    do {
      length = pick(kLengths);
    } while (length > room);
    room /= length;
    if (below(40) == 0) length = 0;
  }
  return shape;
}

std::size_t Sampler::offset(DType dtype) { return below(3) == 0 ? 0 : below(17) * size_of(dtype); }

Floats Sampler::values(std::int64_t count, DType dtype) {
  Floats values(count);
  int power = 0;
  for (float& value : values) {
    if (below(50) == 0) power = static_cast<int>(below(24)) - 16;
    value = std::ldexp(static_cast<float>(below(1 << 24) - (1 << 23)), power - 23);
  }
  // One large value, so that a kernel that overlooks any one element is wrong for a whole group.
  if (count > 0) values[below(2) == 0 ? count - 1 : below(count)] = -1000;
  if (count > 0 && below(5) == 0) values[below(count)] = pick(std::array{NAN, INFINITY, -INFINITY});
  return oracle::load(oracle::store(values, dtype), dtype);
}

Floats Sampler::normal(std::int64_t count) {
  std::normal_distribution<float> distribution;
  Floats values(count);
  for (float& value : values) value = distribution(engine_);
  return values;
}

std::vector<std::int64_t> Sampler::sizes(std::int64_t length, int ranks, std::int64_t step) {
  std::vector<std::int64_t> ends(ranks, length);
  for (int rank = 0; rank + 1 < ranks; ++rank) ends[rank] = below(length + 1) / step * step;
  std::ranges::sort(ends);
  std::adjacent_difference(ends.begin(), ends.end(), ends.begin());
  return ends;
}

}  // namespace fp8comm::test
