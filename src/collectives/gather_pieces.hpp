#pragma once

#include <vector>

#include "kernels/piece.hpp"
#include "src/collectives/gather_plan.hpp"

// Turns the parts of a plan into this rank's work for the kernels.

namespace fp8comm::detail {

std::vector<Piece> pieces_to_measure(const Gather& gather, const Round& round, int rank,
                                     std::uint32_t* table);

std::vector<Piece> pieces_to_pack(const Gather& gather, const Chunk& chunk, int rank,
                                  std::uint32_t* table, std::byte* buffer);

std::vector<Piece> pieces_to_unpack(const Gather& gather, const Chunk& chunk, std::byte* buffer);

}  // namespace fp8comm::detail
