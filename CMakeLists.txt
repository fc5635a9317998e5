# Builds the native modules. setup.py invokes this file, and so does the Makefile for test builds.
cmake_minimum_required(VERSION 3.24)
project(regkernels LANGUAGES CXX)

option(RK_CUDA "Build the CUDA kernels if nvcc is found" ON)
option(RK_REQUIRE_CUDA "Fail if nvcc is not found" OFF)
option(RK_HOST_CUDA "For tests: also build the CUDA kernels as host code" OFF)
option(RK_SANITIZE "For tests: build with ASan and UBSan" OFF)
set(RK_CUDA_ARCH_LIST "" CACHE STRING "Format of TORCH_CUDA_ARCH_LIST; empty to detect the GPUs")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)
include(csrc/python/dlpack.cmake)

# Generates the kernels' declarations and bindings. Editing either input reconfigures the build.
set(GENERATOR_INPUTS ${PROJECT_SOURCE_DIR}/csrc/python/generate_bindings.py
                     ${PROJECT_SOURCE_DIR}/regkernels/backends/contract.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${GENERATOR_INPUTS})
execute_process(COMMAND ${Python_EXECUTABLE} ${GENERATOR_INPUTS} ${CMAKE_BINARY_DIR}/generated
                COMMAND_ERROR_IS_FATAL ANY)

include_directories(csrc ${CMAKE_BINARY_DIR}/generated)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(RK_SANITIZE)
  set(SANITIZERS -fsanitize=address,undefined -fno-sanitize-recover=all)
  # With forced inlining, instrumented kernels take minutes to compile.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${SANITIZERS};-Og;-g1;-Dalways_inline=>")
  add_link_options(${SANITIZERS})
endif()

file(GLOB CPU_SOURCES CONFIGURE_DEPENDS csrc/cpu/*.cpp)
file(GLOB CUDA_SOURCES CONFIGURE_DEPENDS csrc/cuda/*.cu)

# pybind11 is slow to compile, so the bindings are compiled once and linked into every module.
add_library(bindings OBJECT csrc/python/bindings.cpp)
target_link_libraries(bindings PUBLIC pybind11::headers Python::Module)
add_library(cpu_module OBJECT csrc/python/cpu_module.cpp)
target_link_libraries(cpu_module PUBLIC pybind11::headers Python::Module)

foreach(library bindings cpu_module)
  target_compile_options(${library} PRIVATE -O1)
endforeach()

add_custom_target(test_modules)

function(add_native_module name)
  Python_add_library(${name} MODULE WITH_SOABI ${ARGN})
  target_compile_definitions(${name} PRIVATE RK_MODULE=${name})
  target_link_libraries(${name} PRIVATE bindings)
endfunction()

Python_add_library(_signature MODULE WITH_SOABI csrc/python/signature_module.cpp)
target_link_libraries(_signature PRIVATE pybind11::headers)
if(RK_SANITIZE)
  add_dependencies(test_modules _signature)
endif()

Python_add_library(_image_lists MODULE WITH_SOABI csrc/python/image_lists_module.cpp)
target_link_libraries(_image_lists PRIVATE pybind11::headers)
add_dependencies(test_modules _image_lists)

# Each instruction set is a separate module. In a single module, the linker could select the AVX-512
# copy of an inline function for a caller that must run without AVX-512.
function(add_cpu_module isa)
  add_native_module(_cpu_${isa} ${CPU_SOURCES})
  target_link_libraries(_cpu_${isa} PRIVATE cpu_module)
  target_precompile_headers(_cpu_${isa} PRIVATE csrc/cpu/math.h csrc/cpu/tiles.h)
  # A definition whose types differ from the contract's is then a compile error, not an overload.
  target_compile_options(_cpu_${isa} PRIVATE -Werror=missing-declarations -fno-math-errno ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_cpu_${isa} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  if(RK_SANITIZE AND (HOST_HAS_AVX512 OR NOT isa STREQUAL avx512))
    add_dependencies(test_modules _cpu_${isa})
  endif()
endfunction()

if(RK_SANITIZE)
  include(CheckCXXSourceRuns)
  check_cxx_source_runs([[int main() { return !__builtin_cpu_supports("avx512bw"); }]]
                        HOST_HAS_AVX512)
endif()

add_cpu_module(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt)
  add_cpu_module(avx2 ${AVX2})
  # GCC 12 reports false uninitialized-variable warnings inside its own AVX-512 intrinsics.
  add_cpu_module(avx512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl
                 $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
endif()

find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc
             HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(RK_CUDA AND CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  include(csrc/cuda/architectures.cmake)
  add_native_module(_cuda csrc/python/cuda_module.cpp ${CUDA_SOURCES})
  set_target_properties(_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  target_compile_definitions(_cuda PRIVATE RK_ARCHITECTURES="${CUDA_ARCHITECTURE_NAMES}")
  target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${CUDA_GENCODE}>")
  if(RK_HOST_CUDA)
    add_subdirectory(tests/host_cuda)
  endif()
elseif(RK_CUDA AND RK_REQUIRE_CUDA)
  message(FATAL_ERROR "nvcc was not found: add it to PATH, or set CUDA_HOME")
else()
  message(STATUS "Not building the CUDA kernels: GPUs will use the Triton backend")
endif()
