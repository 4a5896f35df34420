# The simulator: a stand-in libamdhip64, and the flags that turn a *.cu into a module for it. It is never installed.
#
# SANITIZE       adds AddressSanitizer, whose shared runtime the process must preload
# PTX_ARCH       runs the branches of this NVIDIA architecture, as in 890, in place of those for matrix units of ARCHS
# PLAIN_MODULES  another build's folder of modules, from which those without WMMA are copied instead of compiled

option(SANITIZE "Build the simulator with AddressSanitizer" OFF)
find_program(CLANG NAMES clang-19 clang REQUIRED)

set(common -shared -fPIC -march=x86-64-v3 -fvisibility=hidden -Wall -Wno-pass-failed -fno-crash-diagnostics)
if(SANITIZE)
    # These run one short answer, and optimising them would take far longer.
    list(APPEND common -O0 -gline-tables-only -fsanitize=address -fsanitize-address-use-after-return=never
        -fno-sanitize-link-runtime)
endif()
set(simulator_flags ${common} PARENT_SCOPE)

# A GPU faults on a misaligned access and x86 does not, so the compiler checks each one. Those checks would keep it
# from inlining a tile's product.
macro(choose_simulator arch)
    string(SUBSTRING ${arch} 3 2 generation)
    set(compiler "${CLANG}")
    set(flags -x c++ -O2 ${simulator_flags} -DSIMULATOR -D__GFX${generation}__ -ffp-contract=off
        -fno-math-errno -fno-strict-aliasing -fno-exceptions -fsanitize=alignment -fno-sanitize-recover=alignment
        -mllvm -inlinehint-threshold=550 -lm)
    if(PTX_ARCH)
        list(APPEND flags -DPTX_ARCH=${PTX_ARCH})
    endif()
    set(extension so)
endmacro()

file(GLOB runtime_sources CONFIGURE_DEPENDS *.cpp)
set(headers lanes.h runtime.h os/os.h)
set(runtime "${CMAKE_BINARY_DIR}/libamdhip64.so.7")
add_custom_command(OUTPUT "${runtime}"
    COMMAND "${CLANG}" --driver-mode=g++ -std=c++17 -O1 ${common} -pthread ${runtime_sources} "${CMAKE_CURRENT_SOURCE_DIR}/os/linux.cpp"
        -o "${runtime}"
    DEPENDS ${runtime_sources} os/linux.cpp ${headers} COMMENT "Compiling the simulator's runtime" VERBATIM)
add_custom_target(runtime ALL DEPENDS "${runtime}")

# It is built with MinGW's headers and libraries, and runs the same modules.
file(GLOB windows_sources CONFIGURE_DEPENDS os/windows*.cpp)
set(dll "${CMAKE_BINARY_DIR}/amdhip64_7.dll")
add_custom_command(OUTPUT "${dll}"
    COMMAND "${CLANG}" --driver-mode=g++ --target=x86_64-w64-windows-gnu -std=c++17 -O1 -shared -static -march=x86-64-v3 -Wall
        -pthread -fuse-ld=lld -s ${runtime_sources} ${windows_sources} -o "${dll}"
    DEPENDS ${runtime_sources} ${windows_sources} ${headers} COMMENT "Compiling the simulator's DLL" VERBATIM)
add_custom_target(windows_runtime DEPENDS "${dll}")
