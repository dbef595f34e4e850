cmake_minimum_required(VERSION 3.18)
project(stoker LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
option(STOKER_THIS_MACHINE_ONLY "Leave out the kernels that this processor cannot run" OFF)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# One module per instruction set, all from one source. Separate modules keep the linker from
# merging an AVX-512 copy of some inline function into code that runs on an older processor.
function(add_kernels isa)
  nanobind_add_module(_kernels_${isa} NOMINSIZE NOSTRIP csrc/bindings.cpp)
  target_include_directories(_kernels_${isa} PRIVATE csrc)
  target_compile_definitions(_kernels_${isa} PRIVATE STOKER_MODULE=_kernels_${isa})
  # A compiler that may fuse a multiply and an add can do so in one tile shape and not in another,
  # which would make bits depend on the batch. The kernels fuse explicitly instead.
  target_compile_options(_kernels_${isa} PRIVATE
    -O3 -Wall -Wextra -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(_kernels_${isa} PRIVATE Threads::Threads)
  install(TARGETS _kernels_${isa} LIBRARY DESTINATION stoker/ops)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c -mbmi2)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  add_kernels(avx2 ${avx2})
  if(STOKER_THIS_MACHINE_ONLY)
    file(STRINGS /proc/cpuinfo runs_avx512 REGEX "avx512f" LIMIT_COUNT 1)
  endif()
  if(runs_avx512 OR NOT STOKER_THIS_MACHINE_ONLY)
    add_kernels(avx512 ${avx512})
    add_kernels(avx512_bf16 ${avx512} -mavx512bf16 -mavx512vnni)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_kernels(neon_dot -march=armv8.2-a+dotprod)
  add_kernels(neon_bf16 -march=armv8.2-a+dotprod+bf16)
endif()
