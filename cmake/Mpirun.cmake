# fp8comm_mpi_test(NAME name RANKS 1 2 ... COMMAND program arguments...)
# Adds the test name.npN for each rank count, with a timeout and with its traffic on loopback.
function(fp8comm_mpi_test)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" NAME "RANKS;COMMAND")
  foreach(ranks IN LISTS arg_RANKS)
    add_test(NAME ${arg_NAME}.np${ranks}
             COMMAND ${PROJECT_SOURCE_DIR}/cmake/mpirun-local ${ranks} ${arg_COMMAND})
    set_tests_properties(${arg_NAME}.np${ranks} PROPERTIES TIMEOUT 630 PROCESSORS ${ranks}
                                                           SKIP_RETURN_CODE 77)
  endforeach()
endfunction()
