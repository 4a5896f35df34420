// The products of rdna.h on the matrix units of RDNA 3 and 4.
//
// A lane gets the sums of its own line of the second operand with eight lines of the first, so vectors go first.
#pragma once

#if defined(__GFX11__)
// The lower lanes get the even lines, and the upper lanes the odd ones.
DEVICE int supplied_vector(int) { return lane_id() % 2 * 8 + lane_id() % 16 / 2; }
#define WMMA_BUILTIN(types) __builtin_amdgcn_wmma_##types##_w32
#else
DEVICE int supplied_vector(int) { return lane_id() % 16; }
#define WMMA_BUILTIN(types) __builtin_amdgcn_wmma_##types##_w32_gfx12
#endif

namespace tiles {
template <class T, class Product> DEVICE void add(TileSums<T>& sums, Product product) {
    T(&s)[8] = sums[0];
    Vector<T, 8> result = product(Vector<T, 8>{s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]});
#pragma unroll
    for (int v = 0; v < 8; v++) s[v] = result[v];
}

DEVICE void add_half_line(TileSums<int>& sums, HalfLine a, HalfLine b) {
    add(sums, [&](Vector<int, 8> earlier) { return WMMA_BUILTIN(i32_16x16x16_iu8)(true, b, true, a, earlier, false); });
}
}  // namespace tiles

DEVICE void add_halves(TileSums<float>& sums, RowTile a, VectorTile b) {
    typedef tiles::Vector<_Float16, 4 * LANE_QUADS> Halves;
    tiles::add(sums, [&](tiles::Vector<float, 8> earlier) {
        return WMMA_BUILTIN(f32_16x16x16_f16)(bit_cast<Halves>(b), bit_cast<Halves>(a), earlier);
    });
}

DEVICE void add_byte_halves(TileSums<int>& low, TileSums<int>& high, RowTile a, VectorTile b) {
    tiles::add_half_line(low, a.halves[0], b.halves[0]);
    tiles::add_half_line(high, a.halves[1], b.halves[1]);
}
