# The runtime's native parts. This folder builds alone, and as a part of the whole project.
cmake_minimum_required(VERSION 3.24)
project(rabbet_runtime LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)

add_library(rabbet_cpu MODULE cpu/cores.c cpu/plan.c cpu/pool.c)
set_target_properties(rabbet_cpu PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
target_compile_options(rabbet_cpu PRIVATE -Wall -Wextra)
target_link_libraries(rabbet_cpu PRIVATE Threads::Threads)
install(TARGETS rabbet_cpu LIBRARY DESTINATION rabbet_runtime/cpu)

# `rabbet export` compiles these into each library that it writes.
install(DIRECTORY cpu/ export/ DESTINATION rabbet_runtime/cpu/sources)

add_subdirectory(sim)
