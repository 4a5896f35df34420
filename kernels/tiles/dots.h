// The products of rdna.h on packed dot instructions, for RDNA 2, which has no matrix units.
//
// Eight neighbouring lanes want the same eight vectors, and each of them loads one. With DPP8 a dot instruction reads
// its operand from any of the eight, so a product is 64 such instructions and nothing else. If each lane loaded all of
// its vectors, the LDS would be the limit.
#pragma once

DEVICE int supplied_vector(int) { return tile_vector(lane_id() % 8); }

namespace tiles {
#if defined(SIMULATOR)
DEVICE int dot(int a, int b, int sum) { return dot4(a, b, sum); }
DEVICE float dot(int a, int b, float sum) {
    return __builtin_amdgcn_fdot2(bit_cast<HalfPair>(a), bit_cast<HalfPair>(b), sum, false);
}

template <class T> DEVICE void add_half_line(TileSums<T>& sums, HalfLine a, HalfLine b) {
    const HalfLine* vectors = sim::exchange(b) + lane_id() / 8 * 8;
    for (int v = 0; v < 8; v++)
        for (int k = 0; k < 4; k++) sums[0][v] = dot(vectors[v][k], a[k], sums[0][v]);
}
#else
// Adds the products of `a` with the `b` of lane `V` of these eight, and of each later one. Given builtins, the compiler
// would spend an instruction on each DPP, which only the bytes of RDNA 3 and 4 need.
template <int V, class T> DEVICE void add_words(T (&sums)[8], int a, int b) {
    constexpr bool HALVES = __is_same(T, float);
#define FROM_LANE_V " dpp8:[%3,%3,%3,%3,%3,%3,%3,%3]"
#define OPERANDS : "+v"(sums[V]) : "v"(b), "v"(a), "n"(V)
#if defined(__GFX10__)
    if constexpr (HALVES) asm volatile("v_dot2c_f32_f16_dpp %0, %1, %2" FROM_LANE_V OPERANDS);
    else asm volatile("v_dot4c_i32_i8_dpp %0, %1, %2" FROM_LANE_V OPERANDS);
#else
    [[maybe_unused]] int word;
    if constexpr (HALVES) asm volatile("v_dot2_f32_f16_e64_dpp %0, %1, %2, %0" FROM_LANE_V OPERANDS);
    else
        asm volatile("v_mov_b32_dpp %1, %2" FROM_LANE_V "\nv_dot4_i32_iu8 %0, %1, %4, %0 neg_lo:[1,1,0]"
                     : "+v"(sums[V]), "=&v"(word)
                     : "v"(b), "n"(V), "v"(a));
#endif
#undef OPERANDS
#undef FROM_LANE_V
    if constexpr (V < 7) add_words<V + 1>(sums, a, b);
}

template <class T> DEVICE void add_half_line(TileSums<T>& sums, HalfLine a, HalfLine b) {
#pragma unroll
    for (int k = 0; k < 4; k++) add_words<0>(sums[0], a[k], b[k]);
}
#endif
}  // namespace tiles

DEVICE void add_halves(TileSums<float>& sums, RowTile a, VectorTile b) {
    tiles::add_half_line(sums, a.halves[0], b.halves[0]);
    tiles::add_half_line(sums, a.halves[1], b.halves[1]);
}

DEVICE void add_byte_halves(TileSums<int>& low, TileSums<int>& high, RowTile a, VectorTile b) {
    tiles::add_half_line(low, a.halves[0], b.halves[0]);
    tiles::add_half_line(high, a.halves[1], b.halves[1]);
}
