cmake_minimum_required(VERSION 3.18)
project(stoker LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
option(STOKER_THIS_MACHINE_ONLY "Leave out the kernels that this processor cannot run" OFF)
option(STOKER_ALL_KERNELS "Build the kernels for every processor, as a wheel for others should" OFF)
include(CheckCXXCompilerFlag)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# One module per instruction set, all from one source. Separate modules keep the linker from
# merging an AVX-512 copy of some inline function into code that runs on an older processor.
function(add_kernels isa)
  message(STATUS "Building the kernels for ${isa}")
  nanobind_add_module(_kernels_${isa} NOMINSIZE NOSTRIP csrc/bindings.cpp)
  target_include_directories(_kernels_${isa} PRIVATE csrc)
  target_compile_definitions(_kernels_${isa} PRIVATE STOKER_MODULE=_kernels_${isa})
  # A compiler that may fuse a multiply and an add can do so in one tile shape and not in another,
  # which would make bits depend on the batch. The kernels fuse explicitly instead.
  target_compile_options(_kernels_${isa} PRIVATE
    -O3 -Wall -Wextra -ffp-contract=off -fno-math-errno ${ARGN})
  if(isa STREQUAL "amx")  # Older Clangs spell these macros without the middle underscore.
    target_compile_definitions(_kernels_amx PRIVATE __AMX_TILE__=1 __AMX_INT8__=1)
  endif()
  target_link_libraries(_kernels_${isa} PRIVATE Threads::Threads)
  install(TARGETS _kernels_${isa} LIBRARY DESTINATION stoker/ops)
endfunction()

# Each build's compiler flags.
set(avx2 -mavx2 -mfma -mf16c -mbmi2)
set(avx_vnni ${avx2} -mavxvnni)
set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
set(avx512_vnni ${avx512} -mavx512vnni)
set(avx512_bf16 ${avx512_vnni} -mavx512bf16)
set(amx ${avx512_bf16} -mamx-tile -mamx-int8 -mamx-bf16)
set(neon_dot -march=armv8.2-a+dotprod)
set(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
set(neon_bf16 -march=armv8.2-a+dotprod+bf16)
set(neon_i8mm_bf16 -march=armv8.2-a+dotprod+i8mm+bf16)

# Each build takes minutes to compile. So an install has the common ones, which let it move to any
# other machine, and of the rest only the one that is the best for this processor.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(best_first amx avx512_bf16 avx512_vnni avx512 avx_vnni avx2)
  set(common avx512_bf16 avx512 avx2)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  set(best_first neon_i8mm_bf16 neon_bf16 neon_i8mm neon_dot)
  set(common neon_bf16 neon_dot)
endif()

# The processor is asked by the same code that asks it at every start.
if(NOT DEFINED STOKER_RUNNABLE AND NOT CMAKE_CROSSCOMPILING)
  try_run(probe_status probe_compiled ${CMAKE_BINARY_DIR}/probe
    ${CMAKE_SOURCE_DIR}/csrc/print_instruction_sets.cpp RUN_OUTPUT_VARIABLE STOKER_RUNNABLE)
endif()

foreach(isa IN LISTS best_first)
  if(STOKER_THIS_MACHINE_ONLY AND NOT isa IN_LIST STOKER_RUNNABLE)
    continue()
  endif()
  if(NOT (STOKER_ALL_KERNELS OR isa IN_LIST common OR (isa IN_LIST STOKER_RUNNABLE AND NOT best)))
    continue()
  endif()
  list(JOIN ${isa} " " flags)
  check_cxx_compiler_flag("${flags}" compiles_${isa})
  if(NOT compiles_${isa})
    message(WARNING "The ${isa} kernels are left out, because the compiler refuses ${flags}")
    continue()
  endif()
  add_kernels(${isa} ${${isa}})
  if(isa IN_LIST STOKER_RUNNABLE AND NOT best)
    set(best ${isa})
  endif()
endforeach()
add_kernels(portable)
