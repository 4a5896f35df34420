// The instructions of ../platform/ptx.h for the CPU. Each architecture gets only those that it has.
//
// Layouts follow the PTX ISA's "Matrix Fragments" sections, whose groupID and threadID_in_group are g and t here.
// Counted in words, they are the same for halves and for bytes.
#pragma once
#include "product.h"

namespace sim {
// Registers of A go down the M rows eight at a time, and then along K four words at a time, as those of B do.
template <int M, int K, class Sum> BUILTIN void mma(Sum* c, const Fragments<M * K / 32>& own) {
    auto& d = product<Sum, M, 8, K>(own, [](Operands<M, 8, K>& operands, int lane, const auto& offer) {
        int g = lane >> 2, t = lane % 4;
        for (int i = 0; i < M * K / 32; i++) operands.a[g + i % (M / 8) * 8][t + i / (M / 8) * 4] = offer.a[i];
        for (int i = 0; i < K / 4; i++) operands.b[t + 4 * i][g] = offer.b[i];
    });
    int g = lane_in_warp() >> 2, t = lane_in_warp() % 4;
    for (int i = 0; i < M / 4; i++) c[i] += d[g + i / 2 * 8][2 * t + i % 2];
}

BUILTIN float widen_bf16(u32 pair, int half) { return __builtin_bit_cast(float, pair >> 16 * half << 16); }

// Lands this lane's copies that belong to groups before `group`.
inline void land_copies(int group) {
    Copies& copies = lane().copies;
    int kept = 0;
    for (int i = 0; i < copies.count; i++) {
        const Copy& copy = copies.list[i];
        if (copy.group < group) __builtin_memcpy(copy.to, copy.from, copy.bytes);
        else copies.list[kept++] = copy;
    }
    copies.count = kept;
}

template <class T, class Combine> BUILTIN T reduce(T value, Combine combine) {
    const T* offers = exchange(value);
    T& result = *(T*)lane().warp->result;
    if (is_first_present()) {
        result = 0;
        for (int from = 0; from < WARP; from++)
            result = combine(result, lane().warp->present >> from & 1 ? offers[from] : 0);
    }
    return result;
}
}  // namespace sim

namespace ptx {
// Lanes 8i to 8i + 7 name the rows of matrix i, and lane (g, t) gets word t of each matrix's row g.
BUILTIN Words4 ldmatrix_x4(const void* row) {
    if ((u64)row % 16) sim::fault("a misaligned row for ldmatrix", nullptr, 0);
    const u32* const* rows = sim::exchange((const u32*)row);
    int g = sim::lane_in_warp() >> 2, t = sim::lane_in_warp() % 4;
    return {{rows[g][t], rows[8 + g][t], rows[16 + g][t], rows[24 + g][t]}};
}

#if PTX_ARCH >= 800
BUILTIN void mma_m16n8k16_f16(float (&c)[4], Words4 a, u32 b0, u32 b1) {
    sim::mma<16, 8>(c, {{a.w[0], a.w[1], a.w[2], a.w[3]}, {b0, b1}});
}

BUILTIN void mma_m16n8k16_bf16(float (&c)[4], Words4 a, u32 b0, u32 b1) {
    const auto* offers = sim::exchange(sim::Fragments<4>{{a.w[0], a.w[1], a.w[2], a.w[3]}, {b0, b1}});
    int g = sim::lane_in_warp() >> 2, t = sim::lane_in_warp() % 4;
    for (int i = 0; i < 4; i++)
        for (int k = 0; k < 16; k++)
            c[i] += sim::widen_bf16(offers[4 * g + k / 2 % 4].a[i / 2 + k / 8 * 2], k % 2) *
                    sim::widen_bf16(offers[4 * (2 * t + i % 2) + k / 2 % 4].b[k / 8], k % 2);
}

BUILTIN u32 add_bf16x2(u32 a, u32 b) {
    auto sum = [&](int half) {
        u32 bits = __builtin_bit_cast(u32, sim::widen_bf16(a, half) + sim::widen_bf16(b, half));
        return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return sum(0) | sum(1) << 16;
}

BUILTIN void mma_m16n8k32_s8(int (&c)[4], Words4 a, u32 b0, u32 b1) {
    sim::mma<16, 8>(c, {{a.w[0], a.w[1], a.w[2], a.w[3]}, {b0, b1}});
}

BUILTIN void mma_m16n8k16_s8(int (&c)[4], u32 a0, u32 a1, u32 b) { sim::mma<16, 4>(c, {{a0, a1}, {b}}); }

// The destination is spoilt at once and written as late as is allowed, so a missing barrier or wait shows.
template <class T> inline void cp_async(T* to, const T* from) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8 || sizeof(T) == 16);
    if (((u64)to | (u64)from) % sizeof(T)) sim::fault("a misaligned cp.async", nullptr, 0);
    sim::Copies& copies = sim::lane().copies;
    if (copies.count == sim::MOST_COPIES) sim::land_copies(copies.group + 1);
    __builtin_memset((void*)to, sim::POISON, sizeof(T));
    copies.list[copies.count++] = {to, from, sizeof(T), copies.group};
}

BUILTIN void cp_async_commit_group() { sim::lane().copies.group++; }
BUILTIN void cp_async_wait_all() { sim::land_copies(++sim::lane().copies.group); }
template <int Pending> BUILTIN void cp_async_wait_group() { sim::land_copies(sim::lane().copies.group - Pending); }

BUILTIN int redux_add(int value) {
    return sim::reduce<u32>(value, [](u32 a, u32 b) { return a + b; });
}

BUILTIN u32 redux_max(u32 value) {
    return sim::reduce(value, [](u32 a, u32 b) { return a > b ? a : b; });
}
#else
BUILTIN void mma_m16n8k8_f16(float (&c)[4], u32 a0, u32 a1, u32 b) { sim::mma<16, 4>(c, {{a0, a1}, {b}}); }

BUILTIN void mma_m8n8k16_s8(int& c0, int& c1, u32 a, u32 b) {
    int c[2] = {c0, c1};
    sim::mma<8, 4>(c, {{a}, {b}});
    c0 = c[0], c1 = c[1];
}
#endif
}  // namespace ptx
