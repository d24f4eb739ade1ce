#include "tests/support/oracle.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace fp8comm::test::oracle {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Layout {
  int exponent_bits;
  int mantissa_bits;
  double largest;
  bool fnuz = false;

  [[nodiscard]] int bits() const { return 1 + exponent_bits + mantissa_bits; }
  [[nodiscard]] int lowest_power() const { return (fnuz ? 1 : 2) - (1 << (exponent_bits - 1)); }
};

Layout layout_of(DType dtype) {
  if (dtype == DType::e4m3fn) return {4, 3, 448};
  if (dtype == DType::e5m2) return {5, 2, 57344};
  if (dtype == DType::e2m5) return {2, 5, 7.875};
  if (dtype == DType::e2m3) return {2, 3, 7.5};
  if (dtype == DType::e2m1) return {2, 1, 6};
  if (dtype == DType::e4m3fnuz) return {4, 3, 240, true};
  if (dtype == DType::e5m2fnuz) return {5, 2, 57344, true};
  if (dtype == DType::f16) return {5, 10, 65504};
  if (dtype == DType::bf16) return {8, 7, std::ldexp(255.0, 120)};
  return {8, 23, std::numeric_limits<float>::max()};
}

std::uint64_t to_bits(double value, const Layout& layout) {
  const std::uint64_t sign_bit = std::uint64_t{1} << (layout.bits() - 1);
  if (std::isnan(value)) return layout.fnuz ? sign_bit : sign_bit - 1;
  const double half_step = std::ldexp(0.5, layout.lowest_power() - layout.mantissa_bits);
  const bool unsigned_zero = layout.fnuz && std::abs(value) <= half_step;
  const std::uint64_t sign = std::signbit(value) && !unsigned_zero ? sign_bit : 0;
  if (std::isinf(value)) return sign + sign_bit - (std::uint64_t{1} << layout.mantissa_bits);
  const double size = std::min(std::abs(value), layout.largest);
  const int power = std::max(size == 0 ? -1000 : std::ilogb(size), layout.lowest_power());
  const double steps = std::nearbyint(std::ldexp(size, layout.mantissa_bits - power));
  return sign +
         (static_cast<std::uint64_t>(power - layout.lowest_power()) << layout.mantissa_bits) +
         static_cast<std::uint64_t>(steps);
}

float from_bits(std::uint64_t bits, const Layout& layout) {
  if (layout.fnuz && bits == 0x80) return kNan;
  const std::uint64_t one = std::uint64_t{1} << layout.mantissa_bits;
  const std::uint64_t fraction = bits % one;
  const int field = static_cast<int>(bits / one % (1U << layout.exponent_bits));
  double size = std::ldexp(static_cast<double>(field == 0 ? fraction : one + fraction),
                           std::max(field - 1, 0) + layout.lowest_power() - layout.mantissa_bits);
  if (size > layout.largest) size = fraction == 0 ? INFINITY : kNan;
  return static_cast<float>(bits >> (layout.bits() - 1) != 0 ? -size : size);
}

/// Each element's group, and the count of groups.
struct Groups {
  std::vector<std::int64_t> of;
  std::int64_t count = 1;

  Groups(const Shape& shape, Scaling scaling) {
    const std::size_t dims = shape.size();
    const std::int64_t columns = dims > 0 ? shape[dims - 1] : 1;
    const std::int64_t rows = dims > 1 ? shape[dims - 2] : 1;
    std::int64_t matrices = 1;
    for (std::size_t dim = 0; dim + 2 < dims; ++dim) matrices *= shape[dim];
    of.resize(matrices * rows * columns);
    if (scaling == Scaling::tensor) return;

    const bool whole_rows = scaling == Scaling::row;
    const std::int64_t height = scaling == Scaling::tile ? 128 : 1;
    const std::int64_t width = whole_rows ? columns : scaling == Scaling::mx ? 32 : 128;
    const std::int64_t down = (rows + height - 1) / height;
    const std::int64_t across = whole_rows ? 1 : (columns + width - 1) / width;
    count = matrices * down * across;
    for (std::int64_t i = 0; i < std::ssize(of); ++i) {
      of[i] =
          (i / columns / rows * down + i / columns % rows / height) * across + i % columns / width;
    }
  }
};

int mx_byte(float amax, double largest) {
  if (!std::isfinite(amax)) return 255;
  const float ratio = amax * static_cast<float>(1 / largest);
  int byte = 0;
  while (byte < 254 && std::ldexp(1.0, byte - 127) < ratio) ++byte;
  return byte;
}

/// An f32 product, except that finite factors give the largest f32 in place of Inf.
float multiply(float a, float b) {
  constexpr float kMost = std::numeric_limits<float>::max();
  return std::isfinite(a) && std::isfinite(b) ? std::clamp(a * b, -kMost, kMost) : a * b;
}

}  // namespace

Bytes store(const Floats& values, DType dtype) {
  const Layout layout = layout_of(dtype);
  Bytes bytes;
  bytes.reserve(values.size() * layout.bits() / 8);
  for (const float value : values) {
    const std::uint64_t bits = to_bits(value, layout);
    for (int shift = 0; shift < layout.bits(); shift += 8) bytes.push_back(bits >> shift);
  }
  return bytes;
}

Floats load(const Bytes& bytes, DType dtype) {
  const Layout layout = layout_of(dtype);
  Floats values;
  for (std::size_t at = 0; at < bytes.size();) {
    std::uint64_t bits = 0;
    for (int shift = 0; shift < layout.bits(); shift += 8)
      bits |= std::uint64_t{bytes[at++]} << shift;
    values.push_back(from_bits(bits, layout));
  }
  return values;
}

int bits_of(DType dtype) { return layout_of(dtype).bits(); }

double largest_of(DType dtype) { return layout_of(dtype).largest; }

Bytes pack(const Bytes& codes, const Shape& shape, DType dtype) {
  const int bits = bits_of(dtype);
  if (bits == 8) return codes;
  Bytes packed;
  int used = 8;
  for (std::size_t i = 0; i < codes.size(); ++i) {
    if (!shape.empty() && i % shape.back() == 0) used = 8;
    for (int bit = 0; bit < bits; ++bit, ++used) {
      if (used == 8) {
        packed.push_back(0);
        used = 0;
      }
      packed.back() |= (codes[i] >> bit & 1) << used;
    }
  }
  return packed;
}

Floats amax(const Floats& values, const Shape& shape, Scaling scaling) {
  const Groups groups(shape, scaling);
  Floats result(groups.count);
  for (std::size_t i = 0; i < values.size(); ++i) {
    float& most = result[groups.of[i]];
    if (std::isnan(values[i]) || std::abs(values[i]) > most) most = std::abs(values[i]);
  }
  return result;
}

Quantized quantize(const Floats& values, const Shape& shape, const Recipe& recipe,
                   const Floats& amax) {
  const double largest = layout_of(recipe.dtype).largest;
  Quantized result;
  Floats multipliers;
  Floats inverses;
  const Groups groups(shape, recipe.scaling);
  Floats limits = amax;
  const bool has_nan = recipe.dtype == DType::e4m3fn || recipe.dtype == DType::e5m2;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!has_nan && !std::isfinite(values[i])) limits[groups.of[i]] = kNan;
  }
  for (const float most : limits) {
    float multiplier = kNan;
    if (recipe.scaling == Scaling::mx) {
      const int byte = mx_byte(most, largest);
      result.scales.push_back(byte);
      if (byte != 255) multiplier = std::ldexp(1.0F, 127 - byte);
    } else if (std::isfinite(most)) {
      multiplier = static_cast<float>(largest / std::max<double>(most, 1e-12));
      if (recipe.pow2) multiplier = std::ldexp(1.0F, std::ilogb(multiplier));
    }
    multipliers.push_back(multiplier);
    inverses.push_back(1 / multiplier);
  }
  if (recipe.scaling != Scaling::mx) result.scales = store(inverses, DType::f32);

  Floats scaled(values.size(), kNan);
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (std::isfinite(values[i])) scaled[i] = multiply(values[i], multipliers[groups.of[i]]);
  }
  result.codes = store(scaled, recipe.dtype);
  return result;
}

Quantized quantize(const Floats& values, const Shape& shape, const Recipe& recipe) {
  return quantize(values, shape, recipe, amax(values, shape, recipe.scaling));
}

Bytes dequantize(const Quantized& input, const Shape& shape, const Recipe& recipe, DType dtype) {
  Floats scales;
  if (recipe.scaling == Scaling::mx) {
    for (const int byte : input.scales) {
      scales.push_back(byte == 255 ? kNan : std::ldexp(1.0F, byte - 127));
    }
  } else {
    scales = load(input.scales, DType::f32);
  }
  const Groups groups(shape, recipe.scaling);
  Floats values = load(input.codes, recipe.dtype);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = multiply(values[i], scales[groups.of[i]]);
  }
  return store(values, dtype);
}

}  // namespace fp8comm::test::oracle
