#include "fp8comm/threads.hpp"
#include "src/communicator/make_communicator.hpp"
#include "src/runtime/limits.hpp"
#include "src/runtime/require.hpp"
#include "src/transport/threads.hpp"

namespace fp8comm {

std::vector<Communicator> make_thread_communicators(int size, const Options& options) {
  FP8COMM_REQUIRE(size >= 1 && size <= detail::limits::kThreads,
                  "make_thread_communicators: size is {}; it takes 1 to {}", size,
                  detail::limits::kThreads);
  const Options resolved = detail::resolve(options);
  std::vector<Communicator> communicators;
  communicators.reserve(size);
  for (auto& transport : detail::make_thread_transports(size, resolved.timeout)) {
    communicators.push_back(detail::make_communicator(std::move(transport), resolved));
  }
  return communicators;
}

}  // namespace fp8comm
