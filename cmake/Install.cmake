# The headers, the libraries, fp8comm-perf, and the package that find_package(fp8comm) reads.

include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/fp8comm)
install(DIRECTORY include/fp8comm TYPE INCLUDE)

# An export for each library, so that a consumer needs the dependencies only of those that it uses.
set(built_components "")
foreach(component core mpi nccl nccl_mpi)
  if(TARGET fp8comm_${component})
    list(APPEND built_components ${component})
    install(TARGETS fp8comm_${component} EXPORT fp8comm-${component}
            INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
    install(EXPORT fp8comm-${component} NAMESPACE fp8comm:: DESTINATION ${package_folder}
            FILE ${component}.targets.cmake)
  endif()
endforeach()

if(TARGET fp8comm-perf)
  # NCCL and MPI often lie outside the loader's path.
  set_target_properties(fp8comm-perf PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS fp8comm-perf)
endif()

set(package ${PROJECT_BINARY_DIR}/package/fp8comm)
configure_file(cmake/fp8comm-config.cmake.in ${package}-config.cmake @ONLY)
write_basic_package_version_file(${package}-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${package}-config.cmake ${package}-config-version.cmake cmake/Mpi.cmake
              cmake/Nccl.cmake DESTINATION ${package_folder})
