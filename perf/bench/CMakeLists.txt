add_library(fp8comm_bench STATIC timing.cpp)
target_link_libraries(fp8comm_bench PUBLIC fp8comm_internal fp8comm::core fmt::fmt)

add_executable(fp8comm-bench-kernels kernels.cpp)
target_link_libraries(fp8comm-bench-kernels PRIVATE fp8comm_bench)

add_executable(fp8comm-bench-copies copies.cpp)
target_link_libraries(fp8comm-bench-copies PRIVATE fp8comm_bench)

add_executable(fp8comm-bench-growth growth.cpp)
target_link_libraries(fp8comm-bench-growth PRIVATE fp8comm_bench)

add_executable(fp8comm-bench-plans plans.cpp)
target_link_libraries(fp8comm-bench-plans PRIVATE fp8comm_bench)

if(FP8COMM_HAS_CUDA)
  target_link_libraries(fp8comm_bench PUBLIC CUDA::cudart_static)
  target_link_options(fp8comm-bench-copies PRIVATE LINKER:--wrap=cudaLaunchKernel)
  add_executable(fp8comm-bench-sums sums.cpp)
  target_link_libraries(fp8comm-bench-sums PRIVATE fp8comm_bench)
  add_executable(fp8comm-bench-peer peer.cpp)
  target_link_libraries(fp8comm-bench-peer PRIVATE fp8comm_bench)
  add_executable(fp8comm-bench-costs costs.cpp)
  target_link_libraries(fp8comm-bench-costs PRIVATE fp8comm_bench)
  target_link_options(fp8comm-bench-costs PRIVATE LINKER:--wrap=cudaLaunchKernel
                      LINKER:--wrap=cudaMemsetAsync)
  add_test(NAME costs COMMAND fp8comm-bench-costs)
  set_tests_properties(costs PROPERTIES TIMEOUT 120 SKIP_RETURN_CODE 77)
endif()
