// The tiles of tiles.h on the matrix units of RDNA 3 and 4.
//
// Lanes l and l + 16 supply one line of each operand: on RDNA 3 both hold all of it, and on RDNA 4 each holds half.
// A lane gets the sums of its own line of the second operand with eight lines of the first.
#pragma once

namespace tiles {
template <class T, int Length> using Vector = T __attribute__((ext_vector_type(Length)));

#if defined(__GFX11__)
// The words that a lane holds of each 16 bytes of a line, and the first of them.
enum { SHARE = 4 };
DEVICE int first_word() { return 0; }
// Where this lane's line of the first operand ends up among the sums: the lower lanes get 0 to 7, the upper 8 to 15.
DEVICE int place_of_line() { return lane() % 2 * 8 + lane() % 16 / 2; }
#define WMMA_BUILTIN(types) __builtin_amdgcn_wmma_##types##_w32
#else
enum { SHARE = 2 };
DEVICE int first_word() { return lane() / 16 * 2; }
DEVICE int place_of_line() { return lane() % 16; }
#define WMMA_BUILTIN(types) __builtin_amdgcn_wmma_##types##_w32_gfx12
#endif

struct Line { Vector<int, SHARE> halves[2]; };

DEVICE Line load(const u8* line) {
    auto share = [&](int half) { return *(const Vector<int, SHARE>*)(line + 16 * half + 4 * first_word()); };
    return {{share(0), share(1)}};
}

DEVICE Vector<float, 8> multiply_halves(Line first, Line second, Vector<float, 8> sums) {
    typedef Vector<_Float16, 4 * SHARE> Halves;
    return WMMA_BUILTIN(f32_16x16x16_f16)(bit_cast<Halves>(first), bit_cast<Halves>(second), sums);
}

template <class T, class Product> DEVICE void add(TileSums<T>& sums, Product product) {
    T(&s)[8] = sums[0];
    Vector<T, 8> result = product(Vector<T, 8>{s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]});
#pragma unroll
    for (int v = 0; v < 8; v++) s[v] = result[v];
}

DEVICE void add_sixteen_bytes(TileSums<int>& sums, Line a, Line b, int half) {
    add(sums, [&](Vector<int, 8> earlier) {
        return WMMA_BUILTIN(i32_16x16x16_iu8)(true, b.halves[half], true, a.halves[half], earlier, false);
    });
}

// This lane's share of a row that four lanes hold in NVIDIA's layout. `fetch(half, lane)` reads one of their words.
template <class Fetch> DEVICE Line gather(int row, Fetch fetch) {
    Line line;
#pragma unroll
    for (int i = 0; i < 2 * SHARE; i++)
        line.halves[i / SHARE][i % SHARE] = fetch(i / SHARE, row % 8 * 4 + first_word() + i % SHARE);
    return line;
}
}  // namespace tiles

typedef tiles::Line RowTile, VectorTile;

DEVICE RowTile load_rows(const u8* first, int stride) { return tiles::load(first + tile_row(0) * stride); }
DEVICE VectorTile load_vectors(const u8* first, int stride) {
    return tiles::load(first + tiles::place_of_line() * stride);
}

// A lane has one half of its row, and lane l + 16 the other.
DEVICE RowTile as_rows(const TileSums<float>& sums) {
    bool is_upper = tiles::lane() >= 16;
    auto word = [&](int i) { return pack_halves(sums[0][2 * i], sums[0][2 * i + 1]); };
    RowTile rows;
#pragma unroll
    for (int i = 0; i < tiles::SHARE; i++) {
        u32 low = word(i), high = word(i + 4 - tiles::SHARE), traded = shuffle_xor(is_upper ? low : high, 16);
        rows.halves[0][i] = is_upper ? traded : low;
        rows.halves[1][i] = is_upper ? high : traded;
    }
    return rows;
}

DEVICE void add_halves(TileSums<float>& sums, RowTile a, VectorTile b) {
    tiles::add(sums, [&](tiles::Vector<float, 8> earlier) { return tiles::multiply_halves(b, a, earlier); });
}

DEVICE void add_byte_halves(TileSums<int>& low, TileSums<int>& high, RowTile a, VectorTile b) {
    tiles::add_sixteen_bytes(low, a, b, 0);
    tiles::add_sixteen_bytes(high, a, b, 1);
}

DEVICE void add_bytes(TileSums<int>& sums, RowTile a, VectorTile b) { add_byte_halves(sums, sums, a, b); }

// The rows of A are ordered so that each half of the warp gets the eight that its lanes want. Lane (g, t) takes row
// 2t + g % 2 of B, and trades with its neighbour in g for the other row's sums.
DEVICE void mma_halves(float (&sum)[4], Words4 a, u32 b0, u32 b1) {
    int g = tiles::lane() / 4, t = tiles::lane() % 4, place = tiles::place_of_line();
    int row = place / 8 * 4 + place % 4 + (place & 4) * 2;
    tiles::Line first = tiles::gather(row, [&](int half, int lane) {
        u32 upper = shuffle(a.w[2 * half], lane), lower = shuffle(a.w[2 * half + 1], lane);
        return row < 8 ? upper : lower;
    });
    tiles::Line second =
        tiles::gather(2 * t + g % 2, [&](int half, int lane) { return shuffle(half ? b1 : b0, lane); });
    tiles::Vector<float, 8> sums = tiles::multiply_halves(first, second, {});
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float even = g & 2 ? sums[4 * half + 2] : sums[4 * half], odd = g & 2 ? sums[4 * half + 3] : sums[4 * half + 1];
        float traded = shuffle_xor(g % 2 ? even : odd, 4);
        sum[2 * half] += g % 2 ? traded : even;
        sum[2 * half + 1] += g % 2 ? odd : traded;
    }
    for (float& one : sum) settle(one);
}
