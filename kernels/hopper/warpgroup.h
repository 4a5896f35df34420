// Hopper's warpgroup instructions: four warps together multiply lines of halves straight from shared memory, and
// meanwhile go on with other work.
#pragma once
#include "../common/hardware.h"

// The layout that NVIDIA calls the 128-byte swizzle: piece p of line l lies in place p ^ l % 8.
enum { LINE_BYTES = 128, PATTERN_BYTES = 8 * LINE_BYTES };

DEVICE int swizzled(int line, int piece) { return line * LINE_BYTES + 16 * (piece ^ line % 8); }

// Dynamic shared memory from the first whole pattern on. The launch must have room for what this skips.
DEVICE u8* shared_patterns() {
    u8* shared = dynamic_shared<u8>();
    return shared + -ptx::shared_address(shared) % PATTERN_BYTES;
}

// Sixteen columns of some lines in shared memory.
struct Operand {
    u32 low;

    DEVICE explicit Operand(const u8* first) : low(1 << 16 | ptx::shared_address(first) >> 4) {}
    DEVICE u64 descriptor() const { return 1ull << 62 | (u64)(PATTERN_BYTES >> 4) << 32 | low; }

    DEVICE Operand skip(int bytes) const {
        Operand later = *this;
        later.low += bytes >> 4;
        return later;
    }
};

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define SUMS_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_64 SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_96 SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS_128 SUMS_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define OUT_32 SIXTEEN(0)
#define OUT_64 OUT_32, SIXTEEN(16)
#define OUT_96 OUT_64, SIXTEEN(32)
#define OUT_128 OUT_96, SIXTEEN(48)
#define WGMMA(N, rest, ...)                                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" SUMS_##N "}, " rest \
                 : OUT_##N                                                                        \
                 : __VA_ARGS__)

// Starts adding the products of the 64 lines of `a` with the 128 of `b`. Lane (g, t) of warp w has in sums[4n + 2i + j]
// that of line 16w + 8i + g with line 8n + 2t + j.
DEVICE void start_wgmma(float (&sums)[64], Operand a, Operand b) {
    WGMMA(128, "%64, %65, 1, 1, 1, 0, 0;", "l"(a.descriptor()), "l"(b.descriptor()));
}

// The same for `Lines` of `b`, with a warp's 16 lines of `a` in registers, laid out as a `RowTile`.
template <int Lines> DEVICE void start_wgmma(float (&sums)[Lines / 2], Words4 a, Operand b) {
#define IN "r"(a.w[0]), "r"(a.w[1]), "r"(a.w[2]), "r"(a.w[3]), "l"(b.descriptor())
    if constexpr (Lines == 32) WGMMA(32, "{%16,%17,%18,%19}, %20, 1, 1, 1, 0;", IN);
    else if constexpr (Lines == 64) WGMMA(64, "{%32,%33,%34,%35}, %36, 1, 1, 1, 0;", IN);
    else if constexpr (Lines == 96) WGMMA(96, "{%48,%49,%50,%51}, %52, 1, 1, 1, 0;", IN);
    else WGMMA(128, "{%64,%65,%66,%67}, %68, 1, 1, 1, 0;", IN);
}

// Keeps the compiler from touching the sums while products run.
template <int Sums> DEVICE void hold(float (&sums)[Sums]) {
#pragma unroll
    for (int i = 0; i < Sums; i += 4) asm volatile("" : FOUR(i)::"memory");
}

// Waits for the whole block, and lets products see what it has put in shared memory.
DEVICE void publish_shared_memory() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    block_sync();
}

DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Ends a run of products; `await_wgmmas_but<N>` ends all but this warp's last N runs.
DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending> DEVICE void await_wgmmas_but() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
