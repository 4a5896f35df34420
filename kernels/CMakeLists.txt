# Builds every *.cu here into one module per architecture, in KERNEL_DIR/<arch>/, with the stamp that the engine checks.
#
#     cmake -S kernels -B build -DARCHS="sm_89;gfx1201" -DKERNEL_DIR=$PREFIX/lib/strata/kernels
#     cmake --build build --parallel
#
# ARCHS          sm_75 and later, or those in architectures.json, separated by semicolons; compute_NN gives PTX for sm_NN and later
# KERNEL_DIR     where the modules go; by default `kernels` in the build folder
# NVCC           NVIDIA's compiler, by default from PATH; NVCC_HOST names its host C++ compiler if it needs telling
# CLANG          a clang of version 17 or later for AMD, by default from PATH; lld must be beside it
# PREFILL_MMQ    prompt kernels that multiply the packed blocks as 8-bit integers
# MMQ_KQUANTS    the same for the K-quants
# WMMA           where AMD has matrix instructions, adds NAME.wmma.* beside each module that can use them
# TEST_KERNELS   adds tests/*.cu
# ONLY_MODULES   a regular expression; leaves out the modules whose file names do not match, so the engine cannot run
# SIMULATOR      builds for the CPU instead; see sim/CMakeLists.txt
#
# The kernels see the three options as macros of 0 or 1. `cmake --install` only copies KERNEL_DIR into the prefix.
cmake_minimum_required(VERSION 3.20)
project(StrataKernels LANGUAGES NONE)

set(ARCHS "" CACHE STRING "Architectures to build for")
set(KERNEL_DIR "${CMAKE_BINARY_DIR}/kernels" CACHE PATH "Where the modules go")
set(NVCC_HOST "" CACHE FILEPATH "nvcc's host compiler")
set(ONLY_MODULES "." CACHE STRING "The modules to build")
option(PREFILL_MMQ "Integer prompt kernels" ON)
option(MMQ_KQUANTS "Integer prompt kernels for the K-quants" ON)
option(WMMA "AMD's matrix instructions" ON)
option(TEST_KERNELS "The kernels that only tests use" OFF)
option(SIMULATOR "Build for the simulator" OFF)

# strata-core/build.rs hashes the same files.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cu)
file(GLOB hashed CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cu *.h *.cuh */*.h */*.cuh)
list(FILTER hashed EXCLUDE REGEX "^(sim|tests)/")
if(TEST_KERNELS)
    file(GLOB test_sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" tests/*.cu)
    list(APPEND sources ${test_sources})
endif()

set(tile_sources)
foreach(source IN LISTS sources)
    file(STRINGS "${source}" includes REGEX "^#include .*/(tiles|gemm)\\.h")
    if(includes)
        list(APPEND tile_sources "${source}")
    endif()
endforeach()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS architectures.json flags.json)
file(READ architectures.json facts)
file(READ flags.json flag_sets)
string(JSON oldest_nvidia GET "${facts}" oldest_nvidia)
foreach(name all nvidia nvcc amd clang)
    string(JSON ${name}_flags GET "${flag_sets}" ${name})
    separate_arguments(${name}_flags)
endforeach()

# Sets `variable` to what architectures.json has at a path of keys, or to a false value.
macro(get_fact variable)
    string(JSON ${variable} ERROR_VARIABLE ignored GET "${facts}" ${ARGN})
endmacro()

# Sets `compiler`, `flags` and `extension`.
macro(choose_compiler arch)
    get_fact(entry architectures ${arch})
    if(arch MATCHES "^(sm|compute)_(1?[0-9][0-9])$" AND CMAKE_MATCH_2 GREATER_EQUAL oldest_nvidia)
        find_program(NVCC nvcc REQUIRED)
        set(compiler "${NVCC}")
        set(extension cubin)
        if(arch MATCHES "^compute_")
            set(extension ptx)
        endif()
        get_fact(target architectures ${arch} compiler_target)
        if(NOT target)
            set(target ${arch})
        endif()
        set(flags -${extension} -arch=${target} ${nvcc_flags} ${nvidia_flags})
        if(NVCC_HOST)
            list(APPEND flags -ccbin "${NVCC_HOST}")
        endif()
    elseif(entry)
        find_program(CLANG NAMES clang-19 clang REQUIRED)
        set(compiler "${CLANG}")
        set(flags ${clang_flags} --offload-arch=${arch} ${amd_flags})
        set(extension hsaco)
    else()
        message(FATAL_ERROR "${arch} is not supported. Strata runs on sm_${oldest_nvidia} and later, and on the AMD "
            "architectures in kernels/architectures.json.")
    endif()
endmacro()

# Compiles `source` into `folder`, and adds it to `modules`.
function(add_module source variant definition)
    get_filename_component(name "${source}" NAME_WE)
    if(NOT "${name}${variant}.${extension}" MATCHES "${ONLY_MODULES}")
        return()
    endif()
    set(module "${folder}/${name}${variant}.${extension}")
    set(depfile "${CMAKE_BINARY_DIR}/${arch}-${name}${variant}.d")
    if(PLAIN_MODULES AND NOT variant)
        set(original "${PLAIN_MODULES}/${name}.${extension}")
        add_custom_command(OUTPUT "${module}" COMMAND "${CMAKE_COMMAND}" -E copy "${original}" "${module}"
            DEPENDS "${original}" VERBATIM)
    else()
        add_custom_command(OUTPUT "${module}"
            COMMAND "${compiler}" ${flags} ${all_flags} ${definitions} ${definition}
                -MD -MF "${depfile}" -MT "${module}" "${CMAKE_CURRENT_SOURCE_DIR}/${source}" -o "${module}"
            DEPENDS "${source}" DEPFILE "${depfile}" COMMENT "Compiling ${name}${variant} for ${arch}" VERBATIM)
    endif()
    set(modules ${modules} "${module}" PARENT_SCOPE)
endfunction()

if(NOT ARCHS)
    message(FATAL_ERROR "Set ARCHS, as in -DARCHS=\"sm_89;gfx1201\".")
endif()
if(SIMULATOR)
    add_subdirectory(sim)
endif()

foreach(arch IN LISTS ARCHS)
    if(SIMULATOR)
        choose_simulator(${arch})
    else()
        choose_compiler(${arch})
    endif()

    get_fact(family architectures ${arch} family)
    get_fact(has_wmma families "${family}" wmma)
    set(options)
    foreach(option PREFILL_MMQ MMQ_KQUANTS WMMA)
        if(NOT ${option} OR (option STREQUAL "WMMA" AND NOT has_wmma))
            list(APPEND options ${option}=0)
        else()
            list(APPEND options ${option}=1)
        endif()
    endforeach()
    list(TRANSFORM options PREPEND -D OUTPUT_VARIABLE definitions)
    list(FILTER definitions EXCLUDE REGEX WMMA)

    set(folder "${KERNEL_DIR}/${arch}")
    file(MAKE_DIRECTORY "${folder}")
    set(modules)
    foreach(source IN LISTS sources)
        add_module("${source}" "" -DWMMA=0)
        if("WMMA=1" IN_LIST options AND source IN_LIST tile_sources)
            add_module("${source}" .wmma -DWMMA=1)
        endif()
    endforeach()

    add_custom_command(OUTPUT "${folder}/stamp.json"
        COMMAND "${CMAKE_COMMAND}" "-DARCH=${arch}" "-DCOMPILER=${compiler}" "-DOPTIONS=${options}"
            "-DHASHED=${hashed}" "-DMODULES=${modules}" "-DSTAMP=${folder}/stamp.json" -P stamp.cmake
        WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
        DEPENDS ${modules} ${hashed} stamp.cmake COMMENT "Stamping ${arch}" VERBATIM)
    add_custom_target(${arch} ALL DEPENDS "${folder}/stamp.json")
    install(DIRECTORY "${folder}" DESTINATION lib/strata/kernels)
endforeach()
