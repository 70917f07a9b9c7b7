# The core of the GPU simulator, which rabbet_runtime.sim loads with ctypes.
cmake_minimum_required(VERSION 3.20)
project(rabbet_sim LANGUAGES C)

add_library(rabbet_sim MODULE
  access.c barrier.c collective.c control.c convert.c copy.c floating.c formats.c global.c
  integer.c kernel.c launch.c matrix.c mbarrier.c ordering.c register_pool.c shared.c traffic.c
  wgmma.c)
set_target_properties(rabbet_sim PROPERTIES C_STANDARD 11 C_VISIBILITY_PRESET hidden)
# PTX says where a multiply and an add are fused, so the compiler must not fuse others.
target_compile_options(rabbet_sim PRIVATE
  -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Wextra -Wno-unused-parameter)
target_link_libraries(rabbet_sim PRIVATE m)
install(TARGETS rabbet_sim LIBRARY DESTINATION rabbet_runtime/sim)
