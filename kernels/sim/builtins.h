// The kernel macros and AMD's builtins for the CPU, so that the simulator runs the same source as a Radeon.
#pragma once
#include "lanes.h"
#include "wmma.h"

#define KERNEL(name, ...) SIMULATED_KERNEL(name, __VA_ARGS__)
#define SIMULATED_KERNEL(name, max_threads, min_blocks, ...)                           \
    static void name(const __VA_ARGS__& args);                                         \
    extern "C" __attribute__((visibility("default"))) const sim::Kernel kernel_##name{ \
        #name, max_threads, sizeof(__VA_ARGS__), [](const void* args) { name(*(const __VA_ARGS__*)args); }}; \
    static void name([[maybe_unused]] const __VA_ARGS__& args)
#define DEVICE inline
// A stream is a thread, and runs one block at a time.
#define SHARED static thread_local
#define TABLE static const
#define GLOBAL

namespace sim {
struct SourceLocation {
    const char* file;
    unsigned line, column;
};

// The C library's clock, under a name of our own, because its header would crowd the kernels' names.
extern "C" int read_clock(int clock, long* seconds_and_nanoseconds) asm("clock_gettime");

inline u64 ticks() {
    long now[2];
    read_clock(1 /* CLOCK_MONOTONIC */, now);
    return now[0] * 100'000'000 + now[1] / 10;
}
}  // namespace sim

// What -fsanitize=alignment calls.
extern "C" __attribute__((used)) inline void __ubsan_handle_type_mismatch_v1_abort(sim::SourceLocation* at, void*) {
    sim::fault("a misaligned access", at->file, at->line);
}

template <class T> BUILTIN T* dynamic_shared() { return (T*)sim::lane().block->dynamic_shared; }

BUILTIN int __builtin_amdgcn_workitem_id_x() { return sim::lane().thread; }
BUILTIN int __builtin_amdgcn_workgroup_size_x() { return sim::lane().block->threads; }
BUILTIN int __builtin_amdgcn_workgroup_id_x() { return sim::lane().block->index[0]; }
BUILTIN int __builtin_amdgcn_workgroup_id_y() { return sim::lane().block->index[1]; }
BUILTIN int __builtin_amdgcn_workgroup_id_z() { return sim::lane().block->index[2]; }
BUILTIN u32 __builtin_amdgcn_grid_size_x() { return sim::lane().block->grid[0] * sim::lane().block->threads; }
BUILTIN u32 __builtin_amdgcn_grid_size_y() { return sim::lane().block->grid[1]; }

// x86 keeps loads in order and stores in order, so only a full fence needs an instruction.
BUILTIN void __builtin_amdgcn_fence(int order, const char*) {
    if (order == __ATOMIC_SEQ_CST) __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

BUILTIN void __builtin_amdgcn_s_barrier() { sim::stop(sim::BARRIER); }
BUILTIN void __builtin_amdgcn_wave_barrier() { sim::stop(sim::EXCHANGE); }
BUILTIN void __builtin_amdgcn_s_sleep(int) { sim::stop(sim::SPIN); }

BUILTIN u32 __builtin_amdgcn_ds_bpermute(u32 byte_address, u32 value) {
    const u32* offers = sim::exchange(value);
    u32 source = byte_address / 4 % sim::WARP;
    // What a lane that has returned holds is undefined, so it reads as a NaN.
    return sim::lane().warp->present >> source & 1 ? offers[source] : ~0u;
}

BUILTIN u32 __builtin_amdgcn_readlane(u32 value, u32 lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, value); }

// Only row_xmask, with every row and bank enabled.
BUILTIN u32 __builtin_amdgcn_update_dpp(u32, u32 value, u32 control, u32, u32, bool) {
    return __builtin_amdgcn_readlane(value, sim::lane_in_warp() ^ (control - 0x160));
}

// A nibble for each lane of a row names a lane of the other row.
BUILTIN u32 __builtin_amdgcn_permlanex16(u32, u32 value, u32 low, u32 high, bool, bool) {
    u32 lane = sim::lane_in_warp();
    return __builtin_amdgcn_readlane(value, (~lane & 16) + ((lane & 8 ? high : low) >> lane % 8 * 4 & 15));
}

BUILTIN u32 __builtin_amdgcn_ballot_w32(bool predicate) {
    typedef char Bytes __attribute__((vector_size(32)));
    Bytes offers;
    __builtin_memcpy(&offers, sim::exchange<i8>(-predicate), sizeof offers);
    return __builtin_ia32_pmovmskb256(offers) & sim::lane().warp->present;
}

namespace sim {
typedef char Bytes16 __attribute__((vector_size(16)));
typedef short Shorts8 __attribute__((vector_size(16)));
typedef int Ints4 __attribute__((vector_size(16)));

// Multiplies bytes as 16-bit numbers, the even ones and the odd ones apart.
BUILTIN int dot4(bool a_signed, int a, bool b_signed, int b, int sum) {
    Shorts8 left = (Shorts8)Ints4{a}, right = (Shorts8)Ints4{b};
    auto odd = [](Shorts8 pairs, bool is_signed) { return pairs >> 8 & (short)(is_signed ? -1 : 255); };
    Ints4 sums = __builtin_ia32_pmaddwd128(odd(left, a_signed), odd(right, b_signed)) +
                 __builtin_ia32_pmaddwd128(odd(left << 8, a_signed), odd(right << 8, b_signed));
    return (u32)sum + sums[0];
}
}  // namespace sim

// Each generation gets only the builtins that its compiler would accept.
#if defined(__GFX10__)
BUILTIN int __builtin_amdgcn_sdot4(int a, int b, int sum, bool) { return sim::dot4(true, a, true, b, sum); }
BUILTIN u64 __builtin_amdgcn_s_memrealtime() { return sim::ticks(); }
#else
BUILTIN int __builtin_amdgcn_sudot4(bool a_signed, int a, bool b_signed, int b, int sum, bool) {
    return sim::dot4(a_signed, a, b_signed, b, sum);
}
BUILTIN u64 __builtin_amdgcn_s_sendmsg_rtnl(int) { return sim::ticks(); }
#endif

// Only for selectors 0 to 7.
BUILTIN u32 __builtin_amdgcn_perm(u32 high, u32 low, u32 selectors) {
    sim::Ints4 table{(int)low, (int)high}, indices{(int)selectors};
    return ((sim::Ints4)__builtin_ia32_pshufb128((sim::Bytes16)table, (sim::Bytes16)indices))[0];
}

// The real one escapes the alignment check.
#define __builtin_nontemporal_load(address) (*(address))

BUILTIN float __builtin_amdgcn_exp2f(float value) { return __builtin_exp2f(value); }
BUILTIN float __builtin_amdgcn_logf(float value) { return __builtin_log2f(value); }
