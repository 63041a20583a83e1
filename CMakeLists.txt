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
target_sources(arfuse_cpu PRIVATE csrc/packing_portable.cpp)
# Without the first, GCC will not vectorise a select that follows floating-point arithmetic. The
# second rounds a product before it is added, so that both ranks of a pair get the same sum. The
# third lets packing take the same memory as vectors, words and bytes.
set(arithmetic -fno-trapping-math -ffp-contract=off -fno-strict-aliasing)
target_compile_options(arfuse_cpu PRIVATE ${arithmetic})
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" ARFUSE_X86)
if(ARFUSE_X86)
  # The last two keep GCC from halving its vectors, and from making more out of its scalars.
  set(avx2 -mavx2 -mf16c -mbmi -mbmi2 -mpopcnt -mtune=haswell -fno-tree-vectorize)
  set(avx512 ${avx2} -mavx512bw -mavx512vl -mavx512dq -mavx512vbmi2)
  foreach(unit avx2 avx512)
    add_library(${unit} OBJECT csrc/packing_x86.cpp)
    set_target_properties(${unit} PROPERTIES
      POSITION_INDEPENDENT_CODE ON CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
    target_compile_options(${unit} PRIVATE ${${unit}} ${arithmetic})
    target_link_libraries(arfuse_cpu PRIVATE ${unit})
  endforeach()
endif()
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(arfuse_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

if(ARFUSE_CUDA STREQUAL "AUTO")
  # CMake cannot recover from a compiler that fails, so a build of its own makes the attempt.
  if(NOT DEFINED CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_PATH PATH_SUFFIXES bin)
  endif()
  if(CMAKE_CUDA_COMPILER OR (NOT DEFINED CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX}))
    set(attempt ${CMAKE_BINARY_DIR}/cuda)
    set(settings)
    foreach(name BUILD_TYPE MAKE_PROGRAM CXX_COMPILER
                 CUDA_COMPILER CUDA_HOST_COMPILER CUDA_FLAGS CUDA_ARCHITECTURES)
      if(DEFINED CMAKE_${name})
        string(APPEND settings "set(CMAKE_${name} [[${CMAKE_${name}}]] CACHE STRING \"\" FORCE)\n")
      endif()
    endforeach()
    file(WRITE ${attempt}/settings.cmake "${settings}")
    execute_process(
      COMMAND ${CMAKE_COMMAND} -G ${CMAKE_GENERATOR} -C settings.cmake -DARFUSE_CUDA=ON
              ${CMAKE_SOURCE_DIR}
      WORKING_DIRECTORY ${attempt} RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
    if(NOT failed)
      execute_process(COMMAND ${CMAKE_COMMAND} --build ${attempt} --target arfuse_cuda
        RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
    endif()
    if(failed)
      message(WARNING "${log}\nnvcc cannot compile the CUDA kernels: building only the CPU library")
      # pip hides that warning, so the package repeats it when the kernels are wanted.
      file(WRITE ${attempt}/libarfuse_cuda.log "${log}")
      install(FILES ${attempt}/libarfuse_cuda.log DESTINATION torch_arfuse)
    else()
      install(PROGRAMS ${attempt}/libarfuse_cuda.so DESTINATION torch_arfuse)
    endif()
  else()
    message(STATUS "There is no nvcc: torch operations will stand in for the CUDA kernels")
  endif()
elseif(ARFUSE_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES all-major)
  endif()
  enable_language(CUDA)
  arfuse_library(arfuse_cuda csrc/cuda.cu)
  # A private, static runtime: the toolkit need not be the one that torch was built with.
  set_target_properties(arfuse_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  target_link_options(arfuse_cuda PRIVATE "LINKER:--exclude-libs,ALL")
endif()
