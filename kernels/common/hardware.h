// Instructions that some GPUs have and others make up for. Each has one meaning everywhere.
#pragma once
#include "../portable.h"

DEVICE int lane_id() { return thread_id() & 31; }
DEVICE int warp_id() { return thread_id() >> 5; }
DEVICE int block_warps() { return block_threads() >> 5; }

template <class T> DEVICE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> DEVICE T greater(T a, T b) { return b > a ? b : a; }
DEVICE int divide_up(int a, int b) { return (a + b - 1) / b; }

template <class T, class Combine> DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int mask = 16; mask > 0; mask /= 2) value = combine(value, shuffle_xor(value, mask));
    return value;
}

template <class T> DEVICE T warp_sum(T value) {
    return warp_reduce(value, [](T a, T b) { return a + b; });
}

template <class T> DEVICE T warp_max(T value) {
    return warp_reduce(value, [](T a, T b) { return greater(a, b); });
}

#if PTX_ARCH >= 800
DEVICE int warp_sum(int value) { return ptx::redux_add(value); }
DEVICE u32 warp_max(u32 value) { return ptx::redux_max(value); }
#endif

// One instruction, where `greater` takes two.
DEVICE float maximum(float a, float b) {
#if defined(__CUDA_ARCH__)
    return fmaxf(a, b);
#else
    return __builtin_fmaxf(a, b);
#endif
}

// For a pointer that has been through memory or an integer, after which the compiler no longer knows where it points.
template <class T> DEVICE T* in_global_memory(T* pointer) {
#if defined(__CUDA_ARCH__)
    __builtin_assume(__isGlobal(pointer));
    return pointer;
#else
    return (T*)platform::global(pointer);
#endif
}

// Starts a copy of 4, 8 or 16 bytes from global to shared memory. `await_copies` ends this thread's.
template <class T> DEVICE void copy_async(T* to, const T* from) {
#if PTX_ARCH >= 800
    ptx::cp_async(to, from);
#else
    *to = *in_global_memory(from);
#endif
}

// The same for 16 bytes that no other block of this multiprocessor wants soon.
DEVICE void copy_past_cache(Words4* to, const Words4* from) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(ptx::shared_address(to)), "l"(from) : "memory");
#else
    copy_async(to, from);
#endif
}

DEVICE void await_copies() {
#if PTX_ARCH >= 800
    ptx::cp_async_wait_all();
#endif
}

// Ends a run of copies; `await_copies_but<N>` ends all but this thread's last N runs.
DEVICE void group_copies() {
#if PTX_ARCH >= 800
    ptx::cp_async_commit_group();
#endif
}

template <int Pending> DEVICE void await_copies_but() {
#if PTX_ARCH >= 800
    ptx::cp_async_wait_group<Pending>();
#endif
}

// `load_streaming` for a reader that wants all the bytes around these too, and so gains from large requests.
DEVICE Words4 load_in_bulk(const Words4* address) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    Words4 bits;
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.w[0]), "=r"(bits.w[1]), "=r"(bits.w[2]), "=r"(bits.w[3])
                 : "l"(address));
    return bits;
#else
    return load_streaming(address);
#endif
}

// Brings a line of global memory into the second-level cache.
DEVICE void prefetch(const void* address) {
#if defined(__CUDA_ARCH__)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Does `work` while some copies to shared memory are on their way, and ends them. `list(copy)` names each one with
// `copy(number, to, from)`, by a constant number below `Count`. AMD has no asynchronous copies, so there the bytes wait
// in registers, and the list is gone through a second time to store them.
template <int Count, class List, class Work> DEVICE void copy_during(List list, Work work) {
#if PTX_ARCH
    list([](int, auto* to, auto* from) {
        if constexpr (sizeof *from == 16) copy_past_cache(to, from);
        else copy_async(to, from);
    });
    work();
    await_copies();
#else
    platform::Vector4 held[Count];
    list([&](int i, auto*, auto* from) {
        const u32* words = (const u32*)in_global_memory(from);
        if constexpr (sizeof *from == 16) held[i] = *(const platform::Vector4*)words;
        else if constexpr (sizeof *from == 8) held[i].xy = *(const platform::Vector2*)words;
        else held[i].x = *words;
    });
    work();
    list([&](int i, auto* to, auto*) {
        if constexpr (sizeof *to == 16) *(platform::Vector4*)to = held[i];
        else if constexpr (sizeof *to == 8) *(platform::Vector2*)to = held[i].xy;
        else *(u32*)to = held[i].x;
    });
#endif
}

// From sm_90 on, a window's kernel starts while the one before it still runs. Every block calls `await_earlier` before
// it reads what that one writes, or writes what it reads. Older kernels have ended. The next kernel starts once all
// blocks have called `start_later` or ended.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
DEVICE void await_earlier() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void start_later() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
#else
DEVICE void await_earlier() {}
DEVICE void start_later() {}
#endif

// For a block that waits for nothing else. Otherwise the next kernel's blocks would keep other streams off the GPU.
DEVICE void await_inputs() { await_earlier(), start_later(); }

// Good to a unit in the last place or two.
DEVICE float fast_reciprocal(float value) {
#if defined(__CUDA_ARCH__)
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#elif defined(SIMULATOR)
    return 1 / value;
#else
    return __builtin_amdgcn_rcpf(value);
#endif
}

DEVICE float fast_inverse_root(float value) {
#if defined(__CUDA_ARCH__)
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    return fast_reciprocal(square_root(value));
#endif
}

// `a / b` for an `a` below a million. A GPU has no integer division, and its stand-in would take a tenth of a
// microsecond.
DEVICE int quotient(int a, int b) { return (int)(((float)a + 0.5f) * fast_reciprocal((float)b)); }

// `(bits ^ flip) & mask`. Given constants, NVIDIA's compiler would spend two instructions on it.
DEVICE u32 flip_and_mask(u32 bits, u32 flip, u32 mask) {
#if defined(__CUDA_ARCH__)
    asm("lop3.b32 %0, %0, %1, %2, 0x28;" : "+r"(bits) : "r"(flip), "r"(mask));
    return bits;
#else
    return (bits ^ flip) & mask;
#endif
}

// Two halves in a word, the first in the low bits.
#if defined(__CUDA_ARCH__)
DEVICE u32 multiply_halves(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 subtract_halves(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}
#else
typedef _Float16 HalfPair __attribute__((ext_vector_type(2)));
DEVICE u32 multiply_halves(u32 a, u32 b) { return bit_cast<u32>(bit_cast<HalfPair>(a) * bit_cast<HalfPair>(b)); }
DEVICE u32 subtract_halves(u32 a, u32 b) { return bit_cast<u32>(bit_cast<HalfPair>(a) - bit_cast<HalfPair>(b)); }
#endif

DEVICE u32 pack_halves(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return float_to_half(low) | (u32)float_to_half(high) << 16;
#endif
}

// Keeps the compiler from moving what is computed from `word` out of a loop, where it would crowd the registers.
template <class Word> DEVICE void pin_in_register(Word& word) {
#if defined(__CUDA_ARCH__)
    asm volatile("" : "+r"(word));
#elif !defined(SIMULATOR)
    asm volatile("" : "+v"(word));
#endif
}
