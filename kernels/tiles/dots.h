// The tiles of tiles.h without matrix units: a lane reads its own rows and vectors whole, and takes dot products.
#pragma once

namespace tiles {
typedef _Float16 Halves2 __attribute__((ext_vector_type(2)));

DEVICE float dot2(u32 a, u32 b, float sum) {
    return __builtin_amdgcn_fdot2(bit_cast<Halves2>(a), bit_cast<Halves2>(b), sum, false);
}
}  // namespace tiles

struct RowTile { Words4 halves[LANE_ROWS][2]; };

// A lane's vectors would take 32 registers, so each product reads them as it goes.
struct VectorTile {
    const u8* first;
    int stride;
};

DEVICE RowTile load_rows(const u8* first, int stride) {
    RowTile rows;
#pragma unroll
    for (int i = 0; i < 2 * LANE_ROWS; i++)
        rows.halves[i / 2][i % 2] = ((const Words4*)(first + tile_row(i / 2) * stride))[i % 2];
    return rows;
}

DEVICE RowTile as_rows(const TileSums<float>& sums) {
    RowTile rows;
#pragma unroll
    for (int i = 0; i < 8 * LANE_ROWS; i++) {
        int r = i / 8, half = i / 4 % 2;
        u32 own = pack_halves(sums[r][2 * half], sums[r][2 * half + 1]);
        rows.halves[r][half].w[i % 4] = shuffle(own, (tiles::lane() & ~3) + i % 4);
    }
    return rows;
}

DEVICE VectorTile load_vectors(const u8* first, int stride) { return {first + tile_vector(0) * stride, stride}; }

namespace tiles {
template <class T, class Dot>
DEVICE void add_dots(TileSums<T>& low, TileSums<T>& high, const RowTile& a, VectorTile b, Dot dot) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        TileSums<T>& sums = half ? high : low;
#pragma unroll
        for (int v = 0; v < LANE_VECTORS; v++) {
            Words4 words = ((const Words4*)(b.first + (tile_vector(v) - tile_vector(0)) * b.stride))[half];
#pragma unroll
            for (int i = 0; i < 4 * LANE_ROWS; i++)
                sums[i / 4][v] = dot(a.halves[i / 4][half].w[i % 4], words.w[i % 4], sums[i / 4][v]);
        }
#pragma unroll
        for (int i = 0; i < 8; i++) settle(sums[i / LANE_VECTORS][i % LANE_VECTORS]);
    }
}
}  // namespace tiles

DEVICE void add_halves(TileSums<float>& sums, const RowTile& a, VectorTile b) {
    tiles::add_dots(sums, sums, a, b, [](u32 a, u32 b, float sum) { return tiles::dot2(a, b, sum); });
}

DEVICE void add_byte_halves(TileSums<int>& low, TileSums<int>& high, const RowTile& a, VectorTile b) {
    tiles::add_dots(low, high, a, b, [](u32 a, u32 b, int sum) { return dot4(a, b, sum); });
}

DEVICE void add_bytes(TileSums<int>& sums, const RowTile& a, VectorTile b) { add_byte_halves(sums, sums, a, b); }

// Each lane fetches the words that its four sums need.
DEVICE void mma_halves(float (&sum)[4], Words4 a, u32 b0, u32 b1) {
    int own_rows = tiles::lane() & ~3, own_columns = tiles::lane() % 4 * 8;
#pragma unroll
    for (int word = 0; word < 8; word++) {
        int half = word / 4, t = word % 4;
        u32 rows[2] = {shuffle(a.w[2 * half], own_rows + t), shuffle(a.w[2 * half + 1], own_rows + t)};
        u32 columns[2] = {shuffle(half ? b1 : b0, own_columns + t), shuffle(half ? b1 : b0, own_columns + 4 + t)};
#pragma unroll
        for (int i = 0; i < 4; i++) sum[i] = tiles::dot2(rows[i / 2], columns[i % 2], sum[i]);
    }
    for (float& one : sum) settle(one);
}
