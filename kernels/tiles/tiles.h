// Matmuls that a warp computes together: on NVIDIA's matrix units, on AMD's, or with dot instructions.
//
// A tile is 16 rows of 32 bytes, which hold halves or signed bytes. The product of a tile of weight rows and a tile of
// vectors has 256 sums. Each form keeps its hardware's own layout, so a kernel asks which values a lane has:
//
//   LANE_ROWS, LANE_VECTORS          a lane holds the sums of this many rows with this many vectors
//   tile_row(r), tile_vector(v)      which ones; vectors come in adjacent pairs
//   ROW_LANES, lane_in_row()         the lanes that share a row, and this one's number among them
//   row_reduce                       combines a value over those lanes
//   load_rows, load_vectors          take a tile from shared memory; its start and stride are multiples of 16
//   add_halves, add_bytes            add the product to `sums`
//   add_byte_halves                  adds that of each row's first 16 bytes to `low`, and that of the rest to `high`;
//                                    both tiles must have been loaded `<BY_HALVES>`
//   as_rows                          turns sums into a tile of halves, whose columns are their vectors
//   GlobalRows                       a tile in global memory that is used again and again
//   GlobalVectors                    a tile that one kernel leaves for another, in the order that is quickest to load
//
// Tiles of halves can also be made in registers. A quad is four neighbouring halves, and a lane supplies LANE_QUADS of
// them from `first_quad()` on, for each of LANE_ROWS rows or vectors:
//
//   rows_of(quad), vectors_of(quad)  `quad(i, q)` is quad `first_quad() + q` of `tile_row(i)` or `supplied_vector(i)`
//
// Such a tile's columns are in an order of its own. It multiplies another of its kind, or `as_rows` of sums in which
// `[r][v]` stands for column `LANE_VECTORS * lane_in_row() + v`.
#pragma once
#include "../common/hardware.h"

enum { LANE_ROWS = PTX_ARCH ? 2 : 1, LANE_VECTORS = 8 / LANE_ROWS, ROW_LANES = 16 / LANE_VECTORS };
constexpr bool BY_HALVES = true;

template <class T> using TileSums = T[LANE_ROWS][LANE_VECTORS];

struct Quad { u32 low, high; };

DEVICE Quad as_quad(Floats4 values) {
    return {pack_halves(values.f[0], values.f[1]), pack_halves(values.f[2], values.f[3])};
}

// Calls `visit(r, v)` for each of a lane's sums in a tile.
template <class Visit> DEVICE void each_tile_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < 8; i++) visit(i / LANE_VECTORS, i % LANE_VECTORS);
}

#if PTX_ARCH
#include "mma.h"
#else
#include "rdna.h"
#endif
