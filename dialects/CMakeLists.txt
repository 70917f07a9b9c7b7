# The `rabbet` dialect: one shared library, and the Python op classes generated from its ODS.
cmake_minimum_required(VERSION 3.24)
project(RabbetDialect LANGUAGES CXX)

# The one look-up of MLIR. Set these two to use another build of MLIR 22 with its Python bindings.
set(RABBET_MLIR_DIR "" CACHE PATH "Holds bin/mlir-tblgen, include/ and _mlir_libs/")
set(RABBET_LLVM_DIR "" CACHE PATH "Holds include/ and lib/libLLVM.so")
if(NOT RABBET_MLIR_DIR OR NOT RABBET_LLVM_DIR)
  if(NOT Python_EXECUTABLE AND NOT DEFINED ENV{VIRTUAL_ENV})
    find_program(Python_EXECUTABLE python HINTS "${PROJECT_SOURCE_DIR}/../.venv/bin" NO_DEFAULT_PATH)
    if(NOT Python_EXECUTABLE)
      unset(Python_EXECUTABLE CACHE)
    endif()
  endif()
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import llvm, mlir; print(list(mlir.__path__)[0], llvm.__path__[0], sep=';', end='')"
    OUTPUT_VARIABLE wheels
    RESULT_VARIABLE missing)
  if(missing)
    message(FATAL_ERROR "${Python_EXECUTABLE} lacks MLIR. Install the `build` extra of pyproject.toml.")
  endif()
  list(GET wheels 0 RABBET_MLIR_DIR)
  list(GET wheels 1 RABBET_LLVM_DIR)
endif()

file(GLOB ods CONFIGURE_DEPENDS include/*.td)
set(generated "")
function(rabbet_tablegen output)
  add_custom_command(
    OUTPUT ${output}
    COMMAND "${RABBET_MLIR_DIR}/bin/mlir-tblgen" ${ARGN} "${PROJECT_SOURCE_DIR}/include/Ops.td"
            -I "${PROJECT_SOURCE_DIR}/include" -I "${RABBET_MLIR_DIR}/include"
            --write-if-changed -o ${output}
    DEPENDS ${ods})
  set(generated ${generated} "${PROJECT_BINARY_DIR}/${output}" PARENT_SCOPE)
endfunction()

rabbet_tablegen(Dialect.h.inc -gen-dialect-decls)
rabbet_tablegen(Dialect.cpp.inc -gen-dialect-defs)
rabbet_tablegen(Attributes.h.inc -gen-attrdef-decls)
rabbet_tablegen(Attributes.cpp.inc -gen-attrdef-defs)
rabbet_tablegen(Types.h.inc -gen-typedef-decls -typedefs-dialect=rabbet)
rabbet_tablegen(Types.cpp.inc -gen-typedef-defs -typedefs-dialect=rabbet)
rabbet_tablegen(Ops.h.inc -gen-op-decls)
rabbet_tablegen(Ops.cpp.inc -gen-op-defs)
rabbet_tablegen(_rabbet_ops_gen.py -gen-python-op-bindings -bind-dialect=rabbet)
add_custom_target(rabbet_dialect_generated DEPENDS ${generated})

file(GLOB sources CONFIGURE_DEPENDS lib/*.cpp)
add_library(rabbet_dialect MODULE ${sources})
add_dependencies(rabbet_dialect rabbet_dialect_generated)
target_compile_features(rabbet_dialect PRIVATE cxx_std_17)
target_include_directories(rabbet_dialect PRIVATE include)
target_include_directories(rabbet_dialect SYSTEM PRIVATE
  "${PROJECT_BINARY_DIR}" "${RABBET_MLIR_DIR}/include" "${RABBET_LLVM_DIR}/include")

# The first three must match MLIR's own build. The library is compiled on every install, and more
# optimisation would cost far more there than it saves in use.
target_compile_options(rabbet_dialect PRIVATE
  -fno-rtti -fno-exceptions -UNDEBUG -Wall -Og -ffunction-sections -fdata-sections)

# The bindings' library exports MLIR's C++ symbols; libMLIR would be a second MLIR in the process.
target_link_libraries(rabbet_dialect PRIVATE
  "${RABBET_MLIR_DIR}/_mlir_libs/libMLIRPythonCAPI.so" "${RABBET_LLVM_DIR}/lib/libLLVM.so")
target_link_options(rabbet_dialect PRIVATE LINKER:--gc-sections LINKER:--no-undefined)
set_target_properties(rabbet_dialect PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  INSTALL_RPATH "$ORIGIN/../mlir/_mlir_libs;$ORIGIN/../llvm/lib")

install(TARGETS rabbet_dialect LIBRARY DESTINATION rabbet_dialect)
install(FILES "${PROJECT_BINARY_DIR}/_rabbet_ops_gen.py" DESTINATION rabbet_dialect)
