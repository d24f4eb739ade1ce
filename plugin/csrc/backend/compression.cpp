#include "plugin/csrc/backend/compression.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

namespace fp8comm::plugin {
namespace {

std::mutex blocks_mutex;
std::vector<std::shared_ptr<Compression>> open_blocks;
std::atomic<bool> any_block_open = false;
thread_local bool is_paused = false;

}  // namespace

void begin_compression(std::shared_ptr<Compression> block) {
  const std::lock_guard lock(blocks_mutex);
  open_blocks.push_back(std::move(block));
  any_block_open = true;
}

void end_compression(const std::shared_ptr<Compression>& block) {
  const std::lock_guard lock(blocks_mutex);
  std::erase(open_blocks, block);
  any_block_open = !open_blocks.empty();
}

bool pause_compression(bool paused) { return std::exchange(is_paused, paused); }

bool is_compressing() { return any_block_open; }

std::shared_ptr<const Compression> compression_of(const c10d::Backend& backend,
                                                  std::string_view collective) {
  if (is_paused) return nullptr;
  const std::lock_guard lock(blocks_mutex);
  const auto latest =
      std::find_if(open_blocks.rbegin(), open_blocks.rend(), [&](const auto& block) {
        return !block->backends || std::ranges::count(*block->backends, &backend) > 0;
      });
  const bool named =
      latest != open_blocks.rend() && std::ranges::count((*latest)->collectives, collective) > 0;
  return named ? *latest : nullptr;
}

}  // namespace fp8comm::plugin
