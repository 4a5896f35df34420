// The tiles of tiles.h on AMD's GPUs.
//
// Lanes l and l + 16 have the sums of row l % 16: the first with vectors 0 to 7, and the second with the rest. A lane
// supplies one line of each operand. wmma.h or dots.h says which line of vectors, and multiplies.
#pragma once

// Both lanes supply all of their line, but on RDNA 4's matrix units each supplies half.
#if WMMA && defined(__GFX12__)
enum { LANE_QUADS = 2 };
#else
enum { LANE_QUADS = 4 };
#endif

namespace tiles {
template <class T, int Length> using Vector = T __attribute__((ext_vector_type(Length)));
typedef Vector<int, LANE_QUADS> HalfLine;
struct Line { HalfLine halves[2]; };
}  // namespace tiles

typedef tiles::Line RowTile, VectorTile;

DEVICE int lane_in_row() { return lane_id() / 16; }
DEVICE int tile_row(int) { return lane_id() % 16; }
DEVICE int tile_vector(int v) { return 8 * lane_in_row() + v; }
DEVICE int first_quad() { return LANE_QUADS * lane_in_row() % 4; }

template <class Combine> DEVICE float row_reduce(float value, Combine combine) {
    return combine(value, shuffle_xor(value, 16));
}

#if WMMA
#include "wmma.h"
#else
#include "dots.h"
#endif

DEVICE void add_bytes(TileSums<int>& sums, RowTile a, VectorTile b) { add_byte_halves(sums, sums, a, b); }

namespace tiles {
// Half a line is one load of 16 bytes, unless it must be a half of each half.
template <bool ByHalves> DEVICE Line load(const u8* line) {
    if constexpr (LANE_QUADS == 2 && !ByHalves) return bit_cast<Line>(((const Vector<int, 4>*)line)[lane_in_row()]);
    else return {{*(const HalfLine*)(line + 4 * first_quad()), *(const HalfLine*)(line + 4 * first_quad() + 16)}};
}

template <class Supply> DEVICE Line line_of(Supply quad) {
    Quad quads[LANE_QUADS];
#pragma unroll
    for (int q = 0; q < LANE_QUADS; q++) quads[q] = quad(0, q);
    Line line;
#pragma unroll
    for (int i = 0; i < 2 * LANE_QUADS; i++)
        line.halves[i / LANE_QUADS][i % LANE_QUADS] = i % 2 ? quads[i / 2].high : quads[i / 2].low;
    return line;
}
}  // namespace tiles

template <bool ByHalves = false> DEVICE RowTile load_rows(const u8* first, int stride) {
    return tiles::load<ByHalves>(first + tile_row(0) * stride);
}

template <bool ByHalves = false> DEVICE VectorTile load_vectors(const u8* first, int stride) {
    return tiles::load<ByHalves>(first + supplied_vector(0) * stride);
}

template <class Supply> DEVICE RowTile rows_of(Supply quad) { return tiles::line_of(quad); }
template <class Supply> DEVICE VectorTile vectors_of(Supply quad) { return tiles::line_of(quad); }

// A lane has half of its row. Where it must supply all, it trades with the lane that has the other half.
DEVICE RowTile as_rows(const TileSums<float>& sums) {
    RowTile rows;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        u32 own = pack_halves(sums[0][2 * i], sums[0][2 * i + 1]);
        if constexpr (LANE_QUADS == 2) {
            rows.halves[i / 2][i % 2] = own;
        } else {
            u32 other = shuffle_xor(own, 16);
            rows.halves[0][i] = lane_in_row() ? other : own;
            rows.halves[1][i] = lane_in_row() ? own : other;
        }
    }
    return rows;
}

// Too large to keep in registers beside a kernel's sums.
struct GlobalRows {
    const u8* first;
    int stride;

    static DEVICE GlobalRows at(const u8* first, int stride) { return {first, stride}; }
    DEVICE RowTile get() const { return load_rows(first, stride); }
};

struct GlobalVectors {
    Words4 lines[16][2];

    template <class At> DEVICE void put(At at) {
        int line = tile_row(0);
        auto word = [&](int v) { return pack_halves(at(line, tile_vector(v)), at(line, tile_vector(v + 1))); };
        lines[line][lane_in_row()] = {{word(0), word(2), word(4), word(6)}};
    }

    DEVICE VectorTile get() const { return load_vectors((const u8*)lines, sizeof lines[0]); }
};
