// The products of rdna.h on packed dot instructions, for RDNA 2, which has no matrix units.
//
// Eight neighbouring lanes want the same eight vectors, and each of them loads one. With DPP8 a dot instruction reads
// its operand from any of the eight, so a product is 64 such instructions and nothing else. If each lane loaded all of
// its vectors, the LDS would be the limit.
#pragma once

DEVICE int supplied_vector(int) { return tile_vector(lane_id() % 8); }

namespace tiles {
#if defined(SIMULATOR)
// Eight dot instructions at once, with the CPU's vectors.
DEVICE Vector<int, 8> dot(Vector<int, 8> a, Vector<int, 8> b, Vector<int, 8> sums) {
    auto left = (Vector<short, 16>)a, right = (Vector<short, 16>)b;
    return sums + __builtin_ia32_pmaddwd256(left >> 8, right >> 8) +
           __builtin_ia32_pmaddwd256(left << 8 >> 8, right << 8 >> 8);
}

DEVICE Vector<float, 8> dot(Vector<int, 8> a, Vector<int, 8> b, Vector<float, 8> sums) {
    auto widen = [](Vector<_Float16, 8> halves) { return __builtin_convertvector(halves, Vector<float, 8>); };
    auto left = (Vector<_Float16, 16>)a, right = (Vector<_Float16, 16>)b;
    sums = __builtin_elementwise_fma(widen(left.even), widen(right.even), sums);
    return __builtin_elementwise_fma(widen(left.odd), widen(right.odd), sums);
}

template <class T> __attribute__((noinline)) void add_half_line(TileSums<T>& sums, HalfLine a, HalfLine b) {
    Vector<int, 32> lines;
    __builtin_memcpy(&lines, sim::exchange(b) + lane_id() / 8 * 8, sizeof lines);
    Vector<int, 8> words[4] = {lines.even.even, lines.odd.even, lines.even.odd, lines.odd.odd};
    Vector<T, 8> totals;
    __builtin_memcpy(&totals, sums[0], sizeof totals);
    for (int k = 0; k < 4; k++) totals = dot(words[k], (Vector<int, 8>)a[k], totals);
    __builtin_memcpy(sums[0], &totals, sizeof totals);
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
