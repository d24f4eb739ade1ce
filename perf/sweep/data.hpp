#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "fp8comm/items.hpp"
#include "perf/sweep/memory.hpp"

// Arithmetic in host memory, on f32, bf16, f16, and the formats of recipes.

namespace fp8comm::perf {

/// Reads as NaN in every type that the sweep uses, scales included.
inline constexpr std::byte kPoison{0xFF};

/// No magnitude of fill_gaussian() is larger.
inline constexpr float kLargestValue = 8;

/// Gaussian values, none of them zero, and independent among seeds. Each seed has a largest
/// magnitude of its own, so a scale that ignores another rank's data comes out wrong.
void fill_gaussian(std::span<std::byte> target, DType dtype, std::uint64_t seed);

/// Rounds to nearest even, with no scale.
void convert(const ConstTensor& source, void* target, DType dtype);

/// The same into `memory`. It waits for the copy.
void upload_as(const Memory& memory, const ConstTensor& source, std::byte* target, DType dtype);

/// total = total `op` term, in fp32, rounded to the type of `total`, which is f32 or the term's.
/// `avg` adds.
void fold(const ConstTensor& term, ReduceOp op, void* total, DType dtype);

void add_magnitudes(const ConstTensor& term, float* total);

void divide(const Tensor& values, int divisor);

}  // namespace fp8comm::perf
