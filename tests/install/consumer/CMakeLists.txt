# A separate project, which knows fp8comm only through its installed package.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

find_package(fp8comm ${WANTED} REQUIRED)

# A program for each target, which links that target alone.
foreach(component core mpi nccl nccl_mpi)
  if(fp8comm_${component}_FOUND)
    add_executable(gather-${component} gather.cpp)
    target_link_libraries(gather-${component} PRIVATE fp8comm::${component})
    string(TOUPPER WITH_${component} macro)
    target_compile_definitions(gather-${component} PRIVATE ${macro})
  endif()
endforeach()
