# Builds the kernel libraries that the toolchain at hand allows. The package runs without either.
cmake_minimum_required(VERSION 3.24)
project(torch_arfuse LANGUAGES NONE)

set(ARFUSE_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (if nvcc works)")

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER AND NOT ARFUSE_CUDA STREQUAL "ON")
  message(WARNING "No C++ compiler: torch operations will stand in for the kernels")
  return()
endif()
enable_language(CXX)

function(arfuse_library name source)
  add_library(${name} MODULE ${source})
  set_target_properties(${name} PROPERTIES
    PREFIX lib SUFFIX .so
    CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden
    CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  install(TARGETS ${name} LIBRARY DESTINATION torch_arfuse)
endfunction()

arfuse_library(arfuse_cpu csrc/cpu.cpp)
# Without this, GCC will not vectorise a select that follows floating-point arithmetic.
target_compile_options(arfuse_cpu PRIVATE -fno-trapping-math)
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(arfuse_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

if(ARFUSE_CUDA STREQUAL "AUTO")
  check_language(CUDA)
endif()
if(ARFUSE_CUDA STREQUAL "ON" OR (ARFUSE_CUDA STREQUAL "AUTO" AND CMAKE_CUDA_COMPILER))
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES all-major)
  endif()
  enable_language(CUDA)
  arfuse_library(arfuse_cuda csrc/cuda.cu)
  # A private, static runtime: the toolkit need not be the one that torch was built with.
  set_target_properties(arfuse_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  target_link_options(arfuse_cuda PRIVATE "LINKER:--exclude-libs,ALL")
else()
  message(STATUS "Not building the CUDA kernels: torch operations will stand in for them")
endif()
