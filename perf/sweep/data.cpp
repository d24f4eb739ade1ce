#include "perf/sweep/data.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>

#include "kernels/numerics.hpp"

namespace fp8comm::perf {
namespace {

template <detail::Format kFormat>
struct Fp8 {
  using Storage = std::uint8_t;
  static float load(Storage code) { return detail::widen(code, detail::format_row(kFormat)); }
  static Storage store(float value) { return detail::to_code(value, detail::format_row(kFormat)); }
};

template <class Visit>
void visit_type(DType dtype, Visit visit) {
  if (dtype == DType::bf16) return visit(detail::BF16{});
  if (dtype == DType::f16) return visit(detail::F16{});
  if (dtype == DType::e4m3fn) return visit(Fp8<detail::Format::e4m3>{});
  if (dtype == DType::e5m2) return visit(Fp8<detail::Format::e5m2>{});
  if (dtype == DType::e2m5) return visit(Fp8<detail::Format::e2m5>{});
  return visit(detail::F32{});
}

/// target[i] = step(target[i], source[i]), in fp32.
template <class From, class To, class Step>
void update(const ConstTensor& source, void* target, Step step) {
  const auto* in = static_cast<const typename From::Storage*>(source.data);
  auto* out = static_cast<typename To::Storage*>(target);
  const std::int64_t count = numel(source.shape);
  for (std::int64_t i = 0; i < count; ++i) {
    out[i] = To::store(step(To::load(out[i]), From::load(in[i])));
  }
}

}  // namespace

void fill_gaussian(std::span<std::byte> target, DType dtype, std::uint64_t seed) {
  // The least of e4m3. Nothing says which of two zeros is the minimum.
  constexpr float kSmallest = 0x1p-9F;
  constexpr int kIndexBits = 12;
  visit_type(dtype, [&]<class Type>(Type) {
    // A fresh Gaussian for each element would take seconds a size.
    std::array<typename Type::Storage, 1 << kIndexBits> palette{};
    std::mt19937_64 engine(seed);
    std::normal_distribution<float> gaussian;
    for (auto& entry : palette) {
      const float value = gaussian(engine);
      entry =
          Type::store(std::copysign(std::clamp(std::abs(value), kSmallest, kLargestValue), value));
    }
    std::uint64_t state = engine();
    const std::byte* const end = target.data() + target.size();
    for (std::byte* at = target.data(); at < end; at += sizeof palette[0]) {
      // Knuth's linear congruential generator, whose high bits are its good ones.
      state = state * 6364136223846793005U + 1442695040888963407U;
      std::memcpy(at, &palette[state >> (64 - kIndexBits)], sizeof palette[0]);
    }
  });
}

void convert(const ConstTensor& source, void* target, DType dtype) {
  visit_type(source.dtype, [&]<class From>(From) {
    visit_type(dtype, [&]<class To>(To) {
      const auto* in = static_cast<const typename From::Storage*>(source.data);
      std::transform(in, in + numel(source.shape), static_cast<typename To::Storage*>(target),
                     [](auto value) { return To::store(From::load(value)); });
    });
  });
}

void upload_as(const Memory& memory, const ConstTensor& source, std::byte* target, DType dtype) {
  const std::size_t bytes = numel(source.shape) * size_of(dtype);
  if (bytes == 0) return;
  const auto* values = static_cast<const std::byte*>(source.data);
  Buffer converted;
  if (dtype != source.dtype) {
    converted = host_memory().allocate(bytes);
    convert(source, converted.data(), dtype);
    values = converted.data();
  }
  memory.copy(target, {values, bytes});
  memory.synchronize();
}

void fold(const ConstTensor& term, ReduceOp op, void* total, DType dtype) {
  visit_type(term.dtype, [&]<class From>(From) {
    const auto apply = [&](auto step) {
      if (dtype == DType::f32) return update<From, detail::F32>(term, total, step);
      return update<From, From>(term, total, step);
    };
    if (op == ReduceOp::min) return apply([](float a, float b) { return std::min(a, b); });
    if (op == ReduceOp::max) return apply([](float a, float b) { return std::max(a, b); });
    return apply([](float a, float b) { return a + b; });
  });
}

void add_magnitudes(const ConstTensor& term, float* total) {
  visit_type(term.dtype, [&]<class From>(From) {
    update<From, detail::F32>(term, total, [](float a, float b) { return a + std::abs(b); });
  });
}

void divide(const Tensor& values, int divisor) {
  visit_type(values.dtype, [&]<class Type>(Type) {
    update<Type, Type>(values, values.data,
                       [by = static_cast<float>(divisor)](float a, float) { return a / by; });
  });
}

}  // namespace fp8comm::perf
