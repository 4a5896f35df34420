# find_package(Strata) gives:
#
# Strata::strata         the shared library
# Strata::strata_static  the static library
# Strata_KERNEL_DIR      the GPU kernels. A program that links statically ships them, or sets `kernel_dir` to this.

get_filename_component(_strata_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(Strata_KERNEL_DIR "${_strata_prefix}/lib/strata/kernels")

if(NOT TARGET Strata::strata)
    add_library(Strata::strata SHARED IMPORTED)
    set_target_properties(Strata::strata PROPERTIES
        IMPORTED_LOCATION "${_strata_prefix}/lib/@SONAME@"
        IMPORTED_SONAME "@SONAME@"
        INTERFACE_INCLUDE_DIRECTORIES "${_strata_prefix}/include")

    add_library(Strata::strata_static STATIC IMPORTED)
    set_target_properties(Strata::strata_static PROPERTIES
        IMPORTED_LOCATION "${_strata_prefix}/lib/libstrata.a"
        INTERFACE_INCLUDE_DIRECTORIES "${_strata_prefix}/include")
    target_link_libraries(Strata::strata_static INTERFACE @SYSTEM_LIBRARIES@)
endif()
unset(_strata_prefix)
