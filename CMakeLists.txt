cmake_minimum_required(VERSION 3.18)
project(shoestring LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: Shoestring will run on its slower PyTorch kernels.")
  return()
endif()
enable_language(CXX)
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  message(WARNING "No native kernels for ${CMAKE_SYSTEM_PROCESSOR}: Shoestring will run on PyTorch's.")
  return()
endif()

add_library(shoestring_kernels MODULE csrc/cpu.cpp csrc/avx2.cpp csrc/avx512.cpp)
target_compile_features(shoestring_kernels PRIVATE cxx_std_17)
set_target_properties(shoestring_kernels PROPERTIES PREFIX "lib" CXX_VISIBILITY_PRESET hidden)

# Only the file of an instruction set is compiled for it; cpu.cpp must run anywhere.
if(MSVC)
  set_source_files_properties(csrc/avx2.cpp PROPERTIES COMPILE_OPTIONS "/arch:AVX2")
  set_source_files_properties(csrc/avx512.cpp PROPERTIES COMPILE_OPTIONS "/arch:AVX512")
else()
  # No contraction: a kernel rounds where its source says so, as its twin does.
  target_compile_options(shoestring_kernels PRIVATE -Wall -Wextra -ffp-contract=off)
  set_source_files_properties(csrc/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
  set_source_files_properties(csrc/avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vl;-mfma")
endif()

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(shoestring_kernels PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "No OpenMP: the native kernels will use one core.")
endif()

install(TARGETS shoestring_kernels LIBRARY DESTINATION shoestring/kernels)
