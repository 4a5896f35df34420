// The tiles of tiles.h on NVIDIA's matrix units. Turing has the same layouts in smaller instructions.
#pragma once

typedef Words4 RowTile, VectorTile;

enum { LANE_QUADS = 1 };

DEVICE int lane_in_row() { return lane_id() % 4; }
DEVICE int tile_row(int r) { return lane_id() / 4 + 8 * r; }
DEVICE int tile_vector(int v) { return v / 2 * 8 + lane_in_row() * 2 + v % 2; }
DEVICE int supplied_vector(int i) { return tile_row(i); }
DEVICE int first_quad() { return lane_in_row(); }

template <class Combine> DEVICE float row_reduce(float value, Combine combine) {
    value = combine(value, shuffle_xor(value, 1));
    return combine(value, shuffle_xor(value, 2));
}

template <bool = false> DEVICE RowTile load_rows(const u8* first, int stride) {
    return ptx::ldmatrix_x4(first + lane_id() % 16 * stride + lane_id() / 16 * 16);
}

// Words 0 and 1 hold the first eight vectors, because an instruction wants them in neighbouring registers.
template <bool = false> DEVICE VectorTile load_vectors(const u8* first, int stride) {
    return ptx::ldmatrix_x4(first + (lane_id() % 8 + lane_id() / 16 * 8) * stride + lane_id() / 8 % 2 * 16);
}

template <class Supply> DEVICE RowTile rows_of(Supply quad) {
    Quad upper = quad(0, 0), lower = quad(1, 0);
    return {{upper.low, lower.low, upper.high, lower.high}};
}

template <class Supply> DEVICE VectorTile vectors_of(Supply quad) {
    Quad upper = quad(0, 0), lower = quad(1, 0);
    return {{upper.low, upper.high, lower.low, lower.high}};
}

DEVICE RowTile as_rows(const TileSums<float>& sums) {
    auto word = [&](int r, int v) { return pack_halves(sums[r][v], sums[r][v + 1]); };
    return {{word(0, 0), word(1, 0), word(0, 2), word(1, 2)}};
}

struct GlobalRows {
    RowTile tile;

    static DEVICE GlobalRows at(const u8* first, int stride) {
        auto word = [&](int r, int v) { return *(const u32*)(first + tile_row(r) * stride + 2 * tile_vector(v)); };
        return {{{word(0, 0), word(1, 0), word(0, 2), word(1, 2)}}};
    }

    DEVICE RowTile get() const { return tile; }
};

struct GlobalVectors {
    VectorTile lanes[32];

    template <class At> DEVICE void put(At at) {
        auto word = [&](int i, int v) {
            return pack_halves(at(supplied_vector(i), tile_vector(v)), at(supplied_vector(i), tile_vector(v) + 1));
        };
        lanes[lane_id()] = {{word(0, 0), word(0, 2), word(1, 0), word(1, 2)}};
    }

    DEVICE VectorTile get() const { return lanes[lane_id()]; }
};

namespace tiles {
DEVICE void mma_halves(float (&sum)[4], Words4 a, u32 b0, u32 b1) {
#if PTX_ARCH >= 800
    ptx::mma_m16n8k16_f16(sum, a, b0, b1);
#else
    ptx::mma_m16n8k8_f16(sum, a.w[0], a.w[1], b0);
    ptx::mma_m16n8k8_f16(sum, a.w[2], a.w[3], b1);
#endif
}

// An instruction takes eight vectors, so `product(sum, n)` is called for the first eight and then for the rest.
template <class T, class Product> DEVICE void by_eights(TileSums<T>& sums, Product product) {
#pragma unroll
    for (int n = 0; n < 2; n++) {
        T sum[4] = {sums[0][2 * n], sums[0][2 * n + 1], sums[1][2 * n], sums[1][2 * n + 1]};
        product(sum, n);
#pragma unroll
        for (int i = 0; i < 4; i++) sums[i / 2][2 * n + i % 2] = sum[i];
    }
}

DEVICE void add_sixteen_bytes(TileSums<int>& sums, RowTile a, VectorTile b, int half) {
    by_eights(sums, [&](int (&sum)[4], int n) {
#if PTX_ARCH >= 800
        ptx::mma_m16n8k16_s8(sum, a.w[2 * half], a.w[2 * half + 1], b.w[2 * n + half]);
#else
        ptx::mma_m8n8k16_s8(sum[0], sum[1], a.w[2 * half], b.w[2 * n + half]);
        ptx::mma_m8n8k16_s8(sum[2], sum[3], a.w[2 * half + 1], b.w[2 * n + half]);
#endif
    });
}
}  // namespace tiles

DEVICE void add_halves(TileSums<float>& sums, RowTile a, VectorTile b) {
    tiles::by_eights(sums, [&](float (&sum)[4], int n) { tiles::mma_halves(sum, a, b.w[2 * n], b.w[2 * n + 1]); });
}

DEVICE void add_byte_halves(TileSums<int>& low, TileSums<int>& high, RowTile a, VectorTile b) {
    tiles::add_sixteen_bytes(low, a, b, 0);
    tiles::add_sixteen_bytes(high, a, b, 1);
}

DEVICE void add_bytes(TileSums<int>& sums, RowTile a, VectorTile b) {
#if PTX_ARCH >= 800
    tiles::by_eights(sums, [&](int (&sum)[4], int n) { ptx::mma_m16n8k32_s8(sum, a, b.w[2 * n], b.w[2 * n + 1]); });
#else
    add_byte_halves(sums, sums, a, b);
#endif
}
