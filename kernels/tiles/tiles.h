// Matmuls that a warp computes together: on NVIDIA's matrix units, on AMD's, or with dot instructions.
//
// A tile is 16 rows of 32 bytes, which hold halves or signed bytes. The product of a tile of weight rows and a tile of
// vectors has 256 sums, and each form deals them to the lanes in its own way:
//
//   LANE_ROWS, LANE_VECTORS          a lane holds the sums of this many rows with this many vectors
//   tile_row(r), tile_vector(v)      which ones; vectors come in adjacent pairs
//   load_rows, load_vectors          take a tile from shared memory, which must not change until its last product;
//                                    its start and stride are multiples of 16
//   add_halves, add_bytes            add the product to `sums`
//   add_byte_halves                  adds that of each row's first 16 bytes to `low`, and that of the rest to `high`
//   row_reduce                       combines a value over the lanes that share a row
//   as_rows                          turns sums into a tile of halves, whose columns are their vectors
//   GlobalRows                       a tile in global memory that is used again and again
//
// Operands that are made in registers go to `mma_halves`, which has NVIDIA's layout in every form.
// With g = lane / 4 and t = lane % 4:
//
//   a.w[0], a.w[2]   words t and t + 4 of row g of A, whose 16 rows are 8 words long; a.w[1], a.w[3]: of row g + 8
//   b0, b1           words t and t + 4 of row g of B, which has 8 such rows
//   sum[0], sum[1]   row g of A times rows 2t and 2t + 1 of B; sum[2], sum[3]: row g + 8 of A
#pragma once
#include "../common/hardware.h"

namespace tiles {
DEVICE int lane() { return thread_id() & 31; }
}

enum { LANE_ROWS = WMMA ? 1 : 2, LANE_VECTORS = 8 / LANE_ROWS };

template <class T> using TileSums = T[LANE_ROWS][LANE_VECTORS];

DEVICE int tile_row(int r) { return WMMA ? tiles::lane() % 16 : tiles::lane() / 4 + 8 * r; }
DEVICE int tile_vector(int v) { return WMMA ? tiles::lane() / 16 * 8 + v : v / 2 * 8 + tiles::lane() % 4 * 2 + v % 2; }

template <class Combine> DEVICE float row_reduce(float value, Combine combine) {
    if (WMMA) return combine(value, shuffle_xor(value, 16));
    value = combine(value, shuffle_xor(value, 1));
    return combine(value, shuffle_xor(value, 2));
}

#if PTX_ARCH
#include "mma.h"
#elif WMMA
#include "wmma.h"
#else
#include "dots.h"
#endif

#if !PTX_ARCH
// These forms' tiles are too large to keep in registers.
struct GlobalRows {
    const u8* first;
    int stride;

    static DEVICE GlobalRows at(const u8* first, int stride) { return {first, stride}; }
    DEVICE RowTile get() const { return load_rows(first, stride); }
};
#endif
