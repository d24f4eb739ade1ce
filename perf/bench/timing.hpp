#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include "fp8comm/fp8comm.hpp"

namespace fp8comm::bench {

/// The median seconds of `job`, after a warm-up: by events on a GPU, and by the clock on the host.
double median_seconds(Stream stream, int repeats, const std::function<void()>& job);

/// Normal values: zeros would flatter the hardware.
void fill_normal(std::byte* data, std::int64_t count, DType dtype, Stream stream);

/// The model of the GPU or the processor.
std::string device_name(Stream stream);

}  // namespace fp8comm::bench
