// The dialect of portable.h for RDNA 2 to 4 in 32-lane waves. The simulator runs this file too, on its own builtins.
#pragma once

#if defined(SIMULATOR)
#include "../sim/builtins.h"
#else
#define KERNEL(name, max_threads, min_blocks, ...) \
    extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, max_threads))) void name(const __VA_ARGS__ args)
#define DEVICE inline __attribute__((device, always_inline))
#define SHARED __attribute__((shared))
#define TABLE static const __attribute__((device))
#define GLOBAL __attribute__((address_space(1)))

extern SHARED Words4 dynamic_shared_words[];
template <class T> DEVICE T* dynamic_shared() { return (T*)dynamic_shared_words; }
#endif

template <class To, class From> DEVICE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy((void*)&to, &from, sizeof to);
    return to;
}

DEVICE int thread_id() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE int block_threads() { return __builtin_amdgcn_workgroup_size_x(); }
DEVICE int block_x() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int block_y() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE int block_z() { return __builtin_amdgcn_workgroup_id_z(); }
DEVICE int grid_x() { return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x(); }
DEVICE int grid_y() { return __builtin_amdgcn_grid_size_y(); }

// The bare barrier instructions order no memory; the fences do.
DEVICE void block_sync() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE void warp_sync() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DEVICE u32 ballot(bool predicate) { return __builtin_amdgcn_ballot_w32(predicate); }
DEVICE int popcount(u32 bits) { return __builtin_popcount(bits); }

DEVICE int dot4(int a, int b, int sum) {
#if defined(__GFX10__)
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#endif
}

// AMD's instruction takes a byte per selector, and the high word first.
DEVICE u32 byte_permute(u32 a, u32 b, u32 selector) {
    u32 pairs = (selector & 0xff) | (selector & 0xff00) << 8;
    return __builtin_amdgcn_perm(b, a, (pairs | pairs << 4) & 0x07070707);
}

DEVICE float half_to_float(u16 half) { return bit_cast<_Float16>(half); }
DEVICE u16 float_to_half(float value) { return bit_cast<u16>((_Float16)value); }
DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float round_even(float value) { return __builtin_rintf(value); }
DEVICE float square_root(float value) { return __builtin_sqrtf(value); }
DEVICE float fast_exp2(float value) { return __builtin_amdgcn_exp2f(value); }
DEVICE float fast_log(float value) { return __builtin_amdgcn_logf(value) * 0.693147181f; }

DEVICE int atomic_add(int* address, int value) { return __atomic_fetch_add(address, value, __ATOMIC_RELAXED); }
DEVICE u32 atomic_add(u32* address, u32 value) { return __atomic_fetch_add(address, value, __ATOMIC_RELAXED); }
DEVICE u32 atomic_exchange(u32* address, u32 value) { return __atomic_exchange_n(address, value, __ATOMIC_RELAXED); }
DEVICE void device_fence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
DEVICE void system_fence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, ""); }
DEVICE void spin_pause() { __builtin_amdgcn_s_sleep(1); }

template <class T> DEVICE void settle([[maybe_unused]] T& value) {
#if !defined(SIMULATOR)
    asm volatile("" : "+v"(value) : : "memory");
#endif
}

// The real-time counter ticks at 100 MHz. From RDNA 3 on, a message reads it.
DEVICE u64 clock_ns() {
#if defined(__GFX10__)
    return __builtin_amdgcn_s_memrealtime() * 10;
#else
    return __builtin_amdgcn_s_sendmsg_rtnl(0x83) * 10;
#endif
}

namespace platform {
typedef u32 Vector2 __attribute__((ext_vector_type(2)));
typedef u32 Vector4 __attribute__((ext_vector_type(4)));

// By way of an integer, or else the compiler would drop the cast and what it says.
template <class T> DEVICE GLOBAL T* global(T* address) { return (GLOBAL T*)(u64)address; }

// ds_bpermute goes through the LDS hardware and must be waited for, so it serves only where nothing else can.
DEVICE u32 shuffle(u32 bits, int lane) {
    if (__builtin_constant_p(lane)) return __builtin_amdgcn_readlane(bits, lane);
    return __builtin_amdgcn_ds_bpermute(lane * 4, bits);
}

// DPP works within a row of 16 lanes, as a part of the instruction that uses its result.
template <int Mask> DEVICE u32 row_xmask(u32 bits) {
    return __builtin_amdgcn_update_dpp(0u, bits, 0x160 + Mask, 15, 15, true);
}

DEVICE u32 shuffle_xor(u32 bits, int mask) {
    switch (mask) {
    case 1: return row_xmask<1>(bits);
    case 2: return row_xmask<2>(bits);
    case 4: return row_xmask<4>(bits);
    case 8: return row_xmask<8>(bits);
    default: return __builtin_amdgcn_permlanex16(bits, bits, 0x76543210, 0xfedcba98, false, true);
    }
}

template <class T> DEVICE T load_streaming(const T* address) { return __builtin_nontemporal_load(global(address)); }
DEVICE Vector4 load_streaming(const Words4* address) { return load_streaming((const Vector4*)address); }

// Each volatile access is waited for at once. Atomic ones pass the same caches and are not, but take 8 bytes at most.
DEVICE Words4 load_published(const Words4* address) {
    u64 low = __atomic_load_n(global((const u64*)address), __ATOMIC_RELAXED);
    u64 high = __atomic_load_n(global((const u64*)address + 1), __ATOMIC_RELAXED);
    return {{(u32)low, (u32)(low >> 32), (u32)high, (u32)(high >> 32)}};
}

// Without `volatile`, stores linger in the second-level cache, where the host cannot see them.
DEVICE u32 load_system(const u32* address) { return *global((const volatile u32*)address); }
DEVICE Vector4 load_system(const Words4* address) { return *global((const volatile Vector4*)address); }
DEVICE void store_system(u32* address, u32 bits) { *global((volatile u32*)address) = bits; }
DEVICE void store_system(Words4* address, Words4 bits) {
    *global((volatile Vector4*)address) = bit_cast<Vector4>(bits);
}
}  // namespace platform
