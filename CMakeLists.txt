# The native parts: the dialect, and the runtime's thread pool and simulator. Each also builds alone.
# `pip install .` runs this file through scikit-build-core.
cmake_minimum_required(VERSION 3.24)
project(rabbet LANGUAGES C CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_subdirectory(dialects)
add_subdirectory(runtime)

# `cmake --build build/all --target check-rabbet` runs lit on the native parts as they are now.
# The tests import the packages from the source tree, so each part is first installed beside its own.
if(NOT SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  get_filename_component(scripts "${Python_EXECUTABLE}" DIRECTORY)
  add_custom_target(check-rabbet
    COMMAND ${CMAKE_COMMAND} --build "${PROJECT_BINARY_DIR}"
    COMMAND ${CMAKE_COMMAND} --install "${PROJECT_BINARY_DIR}/dialects"
            --prefix "${PROJECT_SOURCE_DIR}/dialects"
    COMMAND ${CMAKE_COMMAND} --install "${PROJECT_BINARY_DIR}/runtime"
            --prefix "${PROJECT_SOURCE_DIR}/runtime"
    COMMAND "${scripts}/lit" --succinct --verbose "${PROJECT_SOURCE_DIR}/test"
    USES_TERMINAL)
endif()
