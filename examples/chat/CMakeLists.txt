# cmake -S . -B build -DCMAKE_PREFIX_PATH=~/.local/share/strata && cmake --build build

cmake_minimum_required(VERSION 3.16)
project(chat LANGUAGES CXX)

find_package(Strata 0.1 REQUIRED)
option(STATIC "Link Strata into the program" OFF)

add_executable(chat chat.cpp)
target_compile_features(chat PRIVATE cxx_std_17)
if(STATIC)
    target_link_libraries(chat PRIVATE Strata::strata_static)
    # The shared library finds the GPU kernels beside itself. A program that holds the library has to say where.
    target_compile_definitions(chat PRIVATE KERNEL_DIR="${Strata_KERNEL_DIR}")
else()
    target_link_libraries(chat PRIVATE Strata::strata)
endif()
