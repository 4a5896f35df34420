# find_package(Strata) gives:
#
# Strata::strata     the DLL. Put its folder on the PATH, or ship it with the kernels: it looks for them in ../lib/strata.
# Strata_KERNEL_DIR  the GPU kernels. A program that copies the DLL elsewhere sets `kernel_dir` to this.

get_filename_component(_strata_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(Strata_KERNEL_DIR "${_strata_prefix}/lib/strata/kernels")

if(NOT TARGET Strata::strata)
    add_library(Strata::strata SHARED IMPORTED)
    set_target_properties(Strata::strata PROPERTIES
        IMPORTED_LOCATION "${_strata_prefix}/bin/strata.dll"
        IMPORTED_IMPLIB "${_strata_prefix}/lib/strata.lib"
        INTERFACE_INCLUDE_DIRECTORIES "${_strata_prefix}/include")
endif()
unset(_strata_prefix)
