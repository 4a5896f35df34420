// AMD's matrix builtins for the CPU, in the layout of the generation that is simulated.
#pragma once
#include "product.h"

namespace sim {
// Lane l supplies row l % 16 of A and column l % 16 of B, and gets eight sums of that column.
template <class Sum, class Fragment> BUILTIN Vector<Sum> wmma(Fragment a, Fragment b, Vector<Sum> c) {
    constexpr int WORDS = sizeof(Fragment) / 4;
    Fragments<WORDS> own;
    __builtin_memcpy(own.a, &a, sizeof a), __builtin_memcpy(own.b, &b, sizeof b);
    int column = lane_in_warp() % 16, upper = lane_in_warp() / 16;
#if defined(__GFX11__)
    // The upper lanes repeat the lower ones' operands, and get the odd rows.
    auto& d = product<Sum, 16, 16, WORDS>(own, [](auto& operands, int lane, const auto& offer) {
        if (lane >= 16) {
            if (__builtin_memcmp(&offer, &offer - 16, sizeof offer))
                fault("the halves of a wave differ in WMMA", nullptr, 0);
            return;
        }
        for (int k = 0; k < WORDS; k++) operands.a[lane][k] = offer.a[k], operands.b[k][lane] = offer.b[k];
    });
    for (int i = 0; i < 8; i++) c[i] += d[2 * i + upper][column];
#else
    // The upper lanes hold the second half of the inner dimension, and get the last eight rows.
    auto& d = product<Sum, 16, 16, 2 * WORDS>(own, [](auto& operands, int lane, const auto& offer) {
        for (int i = 0, k = lane / 16 * WORDS; i < WORDS; i++, k++) {
            operands.a[lane % 16][k] = offer.a[i], operands.b[k][lane % 16] = offer.b[i];
        }
    });
    for (int i = 0; i < 8; i++) c[i] += d[8 * upper + i][column];
#endif
    return c;
}

template <class Fragment>
BUILTIN Vector<int> wmma_bytes(bool a_signed, Fragment a, bool b_signed, Fragment b, Vector<int> c, bool clamp) {
    if (!a_signed || !b_signed || clamp) fault("a form of WMMA that is not modelled", nullptr, 0);
    return wmma<int>(a, b, c);
}
}  // namespace sim

#if defined(__GFX11__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 sim::wmma<float, sim::Vector<_Float16, 16>>
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32 sim::wmma_bytes<sim::Vector<int, 4>>
#elif defined(__GFX12__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 sim::wmma<float, sim::Vector<_Float16, 8>>
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12 sim::wmma_bytes<sim::Vector<int, 2>>
#endif
