// The dialect of portable.h for nvcc and NVRTC, from sm_75 on.
#pragma once

#define KERNEL(name, max_threads, min_blocks, ...) \
    extern "C" __global__ void __launch_bounds__(max_threads, min_blocks) name(const __grid_constant__ __VA_ARGS__ args)
#define DEVICE __device__ __forceinline__
#define SHARED __shared__
#define TABLE static const __device__

template <class To, class From> DEVICE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

DEVICE int thread_id() { return threadIdx.x; }
DEVICE int block_threads() { return blockDim.x; }
DEVICE int block_x() { return blockIdx.x; }
DEVICE int block_y() { return blockIdx.y; }
DEVICE int block_z() { return blockIdx.z; }
DEVICE int grid_x() { return gridDim.x; }
DEVICE int grid_y() { return gridDim.y; }

extern __shared__ Words4 dynamic_shared_words[];
template <class T> DEVICE T* dynamic_shared() { return (T*)dynamic_shared_words; }

DEVICE void block_sync() { __syncthreads(); }
DEVICE void warp_sync() { __syncwarp(); }
#define ballot(...) __ballot_sync(~0u, __VA_ARGS__)  // nvcc has a deprecated function of this name

DEVICE int popcount(u32 bits) { return __popc(bits); }
DEVICE int dot4(int a, int b, int sum) { return __dp4a(a, b, sum); }
DEVICE u32 byte_permute(u32 a, u32 b, u32 selector) { return __byte_perm(a, b, selector); }

DEVICE float half_to_float(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

DEVICE u16 float_to_half(float value) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

DEVICE float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
DEVICE float round_even(float value) { return rintf(value); }
DEVICE float square_root(float value) { return __fsqrt_rn(value); }
DEVICE float fast_log(float value) { return __logf(value); }

// exp2f spends three more instructions on subnormal results.
DEVICE float fast_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

DEVICE int atomic_add(int* address, int value) { return atomicAdd(address, value); }
DEVICE u32 atomic_add(u32* address, u32 value) { return atomicAdd(address, value); }
DEVICE u32 atomic_exchange(u32* address, u32 value) { return atomicExch(address, value); }
DEVICE void device_fence() { __threadfence(); }
DEVICE void system_fence() { __threadfence_system(); }
DEVICE void spin_pause() { __nanosleep(20); }

template <class T> DEVICE void settle(T&) {}

DEVICE u64 clock_ns() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

namespace platform {
DEVICE u32 shuffle(u32 bits, int lane) { return __shfl_sync(~0u, bits, lane); }
DEVICE u32 shuffle_xor(u32 bits, int mask) { return __shfl_xor_sync(~0u, bits, mask); }

// These are volatile only so that the compiler never moves one out of the bounds check that guards it.
DEVICE u16 load_streaming(const u16* address) {
    u16 bits;
    asm volatile("ld.global.nc.L1::no_allocate.u16 %0, [%1];" : "=h"(bits) : "l"(address));
    return bits;
}

DEVICE u32 load_streaming(const u32* address) {
    u32 bits;
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(bits) : "l"(address));
    return bits;
}

DEVICE u64 load_streaming(const u64* address) {
    u64 bits;
    asm volatile("ld.global.nc.L1::no_allocate.u64 %0, [%1];" : "=l"(bits) : "l"(address));
    return bits;
}

DEVICE Words4 load_streaming(const Words4* address) {
    Words4 bits;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.w[0]), "=r"(bits.w[1]), "=r"(bits.w[2]), "=r"(bits.w[3])
                 : "l"(address));
    return bits;
}

DEVICE u32 load_system(const u32* address) { return *(const volatile u32*)address; }
DEVICE void store_system(u32* address, u32 bits) { *(volatile u32*)address = bits; }

DEVICE Words4 load_system(const Words4* address) {
    Words4 bits;
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.w[0]), "=r"(bits.w[1]), "=r"(bits.w[2]), "=r"(bits.w[3])
                 : "l"(address)
                 : "memory");
    return bits;
}

DEVICE Words4 load_published(const Words4* address) { return load_system(address); }

DEVICE void store_system(Words4* address, Words4 bits) {
    asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(address), "r"(bits.w[0]), "r"(bits.w[1]), "r"(bits.w[2]), "r"(bits.w[3])
                 : "memory");
}
}  // namespace platform
