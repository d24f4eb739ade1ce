# The tests build the consumer against an installation. This only gives clang-tidy its flags.
add_library(fp8comm_consumer OBJECT EXCLUDE_FROM_ALL consumer/gather.cpp)
target_link_libraries(fp8comm_consumer PRIVATE fp8comm::core)
