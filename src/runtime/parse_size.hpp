#pragma once

#include <cstddef>
#include <string_view>

namespace fp8comm::detail {

/// Reads a count of bytes as people type it: 4096, 8M, 8m, 8MiB, "8 MB", 1.5G. Every unit is a
/// power of 1024, as in nccl-tests. Throws InvalidArgument, which starts with `what`.
std::size_t parse_size(std::string_view text, std::string_view what);

}  // namespace fp8comm::detail
