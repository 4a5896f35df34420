// One kernel dialect for nvcc, NVRTC, clang for AMD and the simulator. It needs no vendor or standard header.
//
// A kernel takes one struct by value, and its blocks are one-dimensional:
//
//     KERNEL(scale, 256, 1, ScaleArgs) { args.y[block_x() * 256 + thread_id()] *= args.factor; }
//
// where 256 is its largest block and 1 the number of blocks that must fit on a multiprocessor at once.
// A warp is 32 lanes everywhere. All its lanes that have not returned must reach each shuffle, ballot and warp_sync
// together. Arithmetic is IEEE with no contraction, so that all but the fast_ functions give the same bits anywhere.
#pragma once

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// Clang checks the alignment of a struct's copy only if that is not trivial, so in the simulator it is not.
#if defined(SIMULATOR)
struct CheckedCopy {
    CheckedCopy() = default;
    CheckedCopy(const CheckedCopy&) {}
    void operator=(const CheckedCopy&) {}
};
#define CHECKED_COPY [[no_unique_address]] CheckedCopy checked;
#else
#define CHECKED_COPY
#endif

struct alignas(16) Words4 { u32 w[4]; CHECKED_COPY };
struct alignas(16) Floats4 { float f[4]; CHECKED_COPY };

// Each platform defines the macros KERNEL, DEVICE (functions), SHARED (block-wide variables) and TABLE (constant
// arrays in global memory), and these functions:
//
//   thread_id, block_threads, block_x/y/z, grid_x/y     where this thread is
//   dynamic_shared<T>()                the launch's shared bytes, 16-byte aligned
//   block_sync(), warp_sync()          barriers, which also order memory within the block or warp
//   ballot(predicate)                  one bit per lane
//   dot4(a, b, sum)                    sum plus the products of four pairs of signed bytes
//   byte_permute(a, b, selector)       byte i is byte (nibble i of selector) of b:a, for nibbles 0 to 7
//   half_to_float, float_to_half, round_even     ties go to even
//   fused(a, b, c), square_root, fast_exp, fast_exp2, fast_log, popcount, bit_cast<To>(from)
//   atomic_add, atomic_exchange        return the old value; shared or global memory
//   device_fence(), system_fence()     order this thread's accesses for other blocks, or for the host too
//   settle(value)                      computes it before later loads start, where the compiler would else spill
//   spin_pause(), clock_ns()           for the body and the bound of a waiting loop
#if defined(__HIP__) || defined(SIMULATOR)
#include "platform/amd.h"
#else
#include "platform/nvidia.h"
#endif

// PTX_ARCH is NVIDIA's architecture, as in 890, on such a GPU and in the simulator's form of one. Elsewhere it is 0.
#if defined(__CUDA_ARCH__)
#define PTX_ARCH __CUDA_ARCH__
#include "platform/ptx.h"
#elif defined(PTX_ARCH)
#include "sim/ptx.h"
#else
#define PTX_ARCH 0
#endif

DEVICE float as_float(u32 bits) { return bit_cast<float>(bits); }
DEVICE u32 as_bits(float value) { return bit_cast<u32>(value); }

// The four-byte value that another lane of this warp holds.
template <class T> DEVICE T shuffle(T value, int lane) {
    return bit_cast<T>(platform::shuffle(bit_cast<u32>(value), lane));
}

// `mask` is a power of two, and should be a constant.
template <class T> DEVICE T shuffle_xor(T value, int mask) {
    return bit_cast<T>(platform::shuffle_xor(bit_cast<u32>(value), mask));
}

namespace platform {
template <int Bytes> struct Sized;
template <> struct Sized<2> { typedef u16 Bits; };
template <> struct Sized<4> { typedef u32 Bits; };
template <> struct Sized<8> { typedef u64 Bits; };
template <> struct Sized<16> { typedef Words4 Bits; };
template <class T> using Bits = typename Sized<sizeof(T)>::Bits;
template <class T> struct Same { typedef T Type; };
}  // namespace platform

// Reads 2, 4, 8 or 16 aligned bytes that no running kernel writes, without keeping them in the first-level cache.
template <class T> DEVICE T load_streaming(const T* address) {
    return bit_cast<T>(platform::load_streaming((const platform::Bits<T>*)address));
}

// Reads and writes 4 or 16 aligned bytes past every cache, for memory that the host uses at the same time.
template <class T> DEVICE T load_system(const T* address) {
    return bit_cast<T>(platform::load_system((const platform::Bits<T>*)address));
}

// The same for 16 bytes that the host has finished writing. They may come in pieces, and many loads are in flight.
template <class T> DEVICE T load_published(const T* address) {
    return bit_cast<T>(platform::load_published((const platform::Bits<T>*)address));
}

template <class T> DEVICE void store_system(T* address, typename platform::Same<T>::Type value) {
    platform::store_system((platform::Bits<T>*)address, bit_cast<platform::Bits<T>>(value));
}

constexpr float LOG2_E = 1.44269504f;
DEVICE float fast_exp(float value) { return fast_exp2(value * LOG2_E); }
