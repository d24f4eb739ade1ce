if(NOT FP8COMM_HAS_MPI)
  message(STATUS "fp8comm: building without the C++ tests, which need MPI")
  return()
endif()
find_package(GTest REQUIRED)

add_executable(
  fp8comm-tests
  collectives/all_gather_test.cpp
  collectives/failures_test.cpp
  collectives/gather_check.cpp
  collectives/groups_test.cpp
  collectives/levels_test.cpp
  collectives/moves_test.cpp
  collectives/plain_reductions_test.cpp
  collectives/plan_test.cpp
  collectives/reduce_check.cpp
  collectives/reductions_test.cpp
  collectives/streams_test.cpp
  collectives/subgroups_test.cpp
  faults/arguments_test.cpp
  faults/injected_test.cpp
  faults/soak_test.cpp
  fsdp/adamw_test.cpp
  fsdp/gradients_test.cpp
  fsdp/lifetimes_test.cpp
  fsdp/model.cpp
  fsdp/weights_test.cpp
  kernels/cast_check.cpp
  kernels/concat_test.cpp
  kernels/fill_test.cpp
  kernels/refusals_test.cpp
  kernels/shapes_test.cpp
  kernels/stochastic_test.cpp
  kernels/tables_test.cpp
  kernels/values_test.cpp
  runtime/parse_test.cpp
  runtime/ranges_test.cpp
  support/buffer.cpp
  support/group.cpp
  support/main.cpp
  support/oracle.cpp
  support/samples.cpp
  transport/mpi_test.cpp
  transport/peer_test.cpp
  transport/threads_test.cpp)
target_link_libraries(fp8comm-tests PRIVATE fp8comm_internal fp8comm::mpi GTest::gtest)
target_compile_definitions(fp8comm-tests PRIVATE FP8COMM_DOCS="${PROJECT_SOURCE_DIR}/docs")
# GoogleTest's headers take longer to parse than most files, and test bodies gain little from -O3.
set_target_properties(fp8comm-tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 11)
target_compile_options(fp8comm-tests PRIVATE -O1 -Wno-sign-compare)
if(FP8COMM_HAS_CUDA)
  target_link_libraries(fp8comm-tests PRIVATE CUDA::cudart_static)
endif()
if(FP8COMM_HAS_NCCL)
  target_sources(fp8comm-tests PRIVATE transport/nccl_test.cpp)
  target_link_libraries(fp8comm-tests PRIVATE fp8comm::nccl_mpi)
endif()

# Suites named Local need one process, and those named Ranks take any number.
set(tests $<TARGET_FILE:fp8comm-tests>)
fp8comm_mpi_test(NAME local RANKS 1 COMMAND ${tests} --gtest_filter=Local*)
fp8comm_mpi_test(NAME ranks RANKS 1 2 3 4 COMMAND ${tests} --gtest_filter=Ranks*)
fp8comm_mpi_test(NAME ranks RANKS 8 COMMAND ${tests}
                 --gtest_filter=Ranks*:-*/AllGather.*Chunks*:*.RandomGradientsEqualTheOracle/*)

fp8comm_mpi_test(NAME portable RANKS 1 COMMAND ${tests}
                 --gtest_filter=Local/Values*/host:Local/Shapes*/host:Local/Reductions*2_threads_host:LocalHost*:-*Huge*)
set_tests_properties(portable.np1 PROPERTIES ENVIRONMENT FP8COMM_HOST_ISA=portable)

fp8comm_mpi_test(NAME soak RANKS 2 COMMAND ${tests} --gtest_filter=Ranks/Soak*host)
set_tests_properties(soak.np2 PROPERTIES ENVIRONMENT FP8COMM_TEST_SOAK=100)

fp8comm_mpi_test(NAME listener RANKS 2 COMMAND ${tests} --gtest_filter=Listener*
                 --gtest_also_run_disabled_tests)
set_tests_properties(listener.np2 PROPERTIES PASS_REGULAR_EXPRESSION "failed on rank 1")

add_executable(fp8comm-watchdog-tests transport/watchdog_test.cpp ../src/transport/call.cpp
                                      ../src/transport/watchdog.cpp)
target_include_directories(fp8comm-watchdog-tests PRIVATE ../include)
target_link_libraries(fp8comm-watchdog-tests PRIVATE fp8comm_internal fmt::fmt GTest::gtest_main)
target_compile_options(fp8comm-watchdog-tests PRIVATE -O0 -Wno-sign-compare)
add_test(NAME watchdog COMMAND fp8comm-watchdog-tests)
set_tests_properties(watchdog PROPERTIES TIMEOUT 60)

if(FP8COMM_HAS_CUDA)
  # It takes the driver's name, in a folder where no other program finds it.
  add_library(fp8comm-fake-gpus SHARED support/fake_gpus.cpp)
  set_target_properties(fp8comm-fake-gpus PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                                     LIBRARY_OUTPUT_DIRECTORY fake_gpus)
  target_link_libraries(fp8comm-fake-gpus PRIVATE fp8comm_internal)
  add_executable(fp8comm-device-tests runtime/devices_test.cpp)
  # The fake comes first, and must define each call of CUDA's that the library has. If it lacks one,
  # the linker takes the whole of the real runtime, which shows no device 3.
  target_link_libraries(fp8comm-device-tests PRIVATE -Wl,--no-as-needed fp8comm-fake-gpus
                        fp8comm::core fp8comm_internal GTest::gtest_main CUDA::cudart_static)
  if(FP8COMM_HAS_NCCL)
    target_link_libraries(fp8comm-device-tests PRIVATE fp8comm::nccl)
  endif()
  target_compile_options(fp8comm-device-tests PRIVATE -O0)
  add_test(NAME devices COMMAND fp8comm-device-tests)
  set_tests_properties(devices PROPERTIES TIMEOUT 60)
endif()

add_executable(fp8comm-lose-rank faults/lose_rank.cpp)
target_link_libraries(fp8comm-lose-rank PRIVATE fp8comm_internal fp8comm::mpi fmt::fmt)
target_compile_options(fp8comm-lose-rank PRIVATE -O0)
if(FP8COMM_HAS_NCCL)
  target_link_libraries(fp8comm-lose-rank PRIVATE fp8comm::nccl_mpi)
endif()
foreach(fabric mpi-host peer-host mpi-cuda nccl-cuda peer-cuda)
  string(REPLACE - ";" words ${fabric})
  foreach(fault stop skip kill)
    # Without recovery, mpirun ends the job as soon as a rank dies.
    fp8comm_mpi_test(NAME lose-${fabric}-${fault} RANKS 3 COMMAND --enable-recovery
                     $<TARGET_FILE:fp8comm-lose-rank> ${words} ${fault})
    set_tests_properties(
      lose-${fabric}-${fault}.np3 PROPERTIES PASS_REGULAR_EXPRESSION "2 of 2 survivors passed"
                                             SKIP_REGULAR_EXPRESSION "Skipped:")
  endforeach()
endforeach()

# On two nodes of two, the lost rank has a neighbour on each level, and one rank is on neither.
foreach(scenario mpi-host-stop-gather mpi-host-kill-sum peer-host-stop-gather peer-host-kill-sum
                 nccl-cuda-stop-gather nccl-cuda-stop-sum)
  string(REPLACE - ";" words ${scenario})
  fp8comm_mpi_test(NAME lose-${scenario} RANKS 4 COMMAND --enable-recovery
                   $<TARGET_FILE:fp8comm-lose-rank> ${words})
  set_tests_properties(lose-${scenario}.np4 PROPERTIES PASS_REGULAR_EXPRESSION
                                            "3 of 3 survivors passed" SKIP_REGULAR_EXPRESSION "Skipped:")
endforeach()

# tests/docs/test_cpp_example.py runs it.
add_executable(fp8comm-example-fsdp ${PROJECT_SOURCE_DIR}/docs/examples/train_fsdp.cpp)
target_link_libraries(fp8comm-example-fsdp PRIVATE fp8comm::mpi)

add_subdirectory(docs)
