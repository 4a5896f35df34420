// What the two kinds of matmul over a prompt chunk share.
//
// A block makes GEMM_ROWS outputs for each of its vectors, GEMM_STEP columns a step. Each thread unpacks one row
// into shared memory, in one form for all formats, and each warp multiplies its own 32 rows by all the vectors.
#pragma once
#include "../tiles/tiles.h"
#include "arithmetic.h"
#include "formats.h"

enum { STEP = GEMM_STEP, ROW_TILES = 2 };

template <int Vectors> using WarpSums = TileSums<float>[ROW_TILES][Vectors / 16];

template <class Args> DEVICE int part_index(const Args& args, int block) {
    int index = 0;
    while (block >= args.parts[index].end_block) index++;
    return index;
}

// The first row of one of a part's blocks, which have `rows` each.
template <class Part> DEVICE int first_row_of(const Part& part, int block, int rows) {
    return (block - part.end_block + divide_up(part.weights.rows, rows)) * rows;
}

// A value for each row whose sums a lane holds. A warp's rows are dealt out so that these are neighbours in the matrix.
enum { OWN_ROWS = ROW_TILES * LANE_ROWS };
struct alignas(4 * OWN_ROWS) OwnRows { float f[OWN_ROWS]; };

// Among the block's rows: the first of those, and the one that this thread unpacks.
DEVICE int first_own_row() { return 32 * warp_id() + OWN_ROWS * tile_row(0); }
DEVICE int unpacked_row() {
    return 32 * warp_id() + lane_id() % (32 / OWN_ROWS) * OWN_ROWS + lane_id() / (32 / OWN_ROWS);
}

// One block's share. Grid x counts each matrix's groups of rows in turn, and grid y the tiles of vectors.
// Routing makes tiles of GEMM_VECTORS, so a narrower block takes a part of one, and a wider one takes several.
template <int Vectors> struct GemmJob {
    static constexpr int PARTS = (GEMM_VECTORS + Vectors - 1) / Vectors;

    const ProjectPart& part;
    // The packed tile with this thread's row.
    const u8* tile;
    int first_row, first_output, vectors;

    DEVICE explicit GemmJob(const GemmArgs& args, int own_row = unpacked_row())
        : part(args.parts[part_index(args, block_x())]) {
        u64 data = (u64)part.weights.data;
        first_row = first_row_of(part, block_x(), GEMM_ROWS);
        first_output = block_y() * Vectors;
        vectors = lesser(args.vectors - first_output, Vectors);
        if (const ChunkRouting& routing = args.routing; routing.tiles) {
            int index = routing.first_tiles[args.first_expert] + block_y() / PARTS;
            vectors = 0;
            if (index >= routing.first_tiles[args.end_expert]) return;
            ExpertTile routed = routing.tiles[index];
            int skipped = block_y() % PARTS * Vectors;
            if constexpr (Vectors > GEMM_VECTORS) {
                // An expert needs only the first of its blocks.
                skipped = (index - routing.first_tiles[routed.expert]) * (Vectors - GEMM_VECTORS);
                routed.vectors = routing.first_outputs[routed.expert + 1] - routed.first_output;
            }
            u64 place = (u64)routing.places[routed.expert];
            data += place;
            first_output = routed.first_output + skipped;
            vectors = place ? lesser(routed.vectors - skipped, Vectors) : 0;
        }
        int row = lesser(first_row + own_row, part.weights.rows - 1);
        tile = (const u8*)data + (row >> 4) * part.weights.tile_bytes;
    }

    // A vector's number in the input. Those past the last repeat it.
    DEVICE u32 input(const GemmArgs& args, int vector) const {
        int output = first_output + lesser(vector, vectors - 1);
        return args.gathers ? args.routing.sources[output] : output;
    }

    // Stores each vector's sums times `scale(vector)`.
    template <class Scale> DEVICE void store(const WarpSums<Vectors>& sums, Scale scale) const {
        int row = first_row + first_own_row(), rows = part.weights.rows;
        if (row >= rows) return;
        float* out = in_global_memory(part.out) + (i64)(first_output + tile_vector(0)) * rows + row;
        auto each_vector = [&](auto write) {
#pragma unroll
            for (int i = 0; i < Vectors / 16 * LANE_VECTORS; i++) {
                int n = i / LANE_VECTORS, v = i % LANE_VECTORS, vector = 16 * n + tile_vector(v);
                OwnRows own;
#pragma unroll
                for (int j = 0; j < OWN_ROWS; j++) own.f[j] = sums[j / LANE_ROWS][n][j % LANE_ROWS][v] * scale(vector);
                if (vector < vectors) write(out + (vector - tile_vector(0)) * rows, own);
            }
        };
        if (rows % OWN_ROWS == 0) return each_vector([](float* to, OwnRows own) { *(OwnRows*)to = own; });
        each_vector([&](float* to, OwnRows own) {
#pragma unroll
            for (int j = 0; j < OWN_ROWS; j++)
                if (row + j < rows) to[j] = own.f[j];
        });
    }
};

// Copies the format's codebook to `scratch`.
DEVICE const u32* stage_codebook(void* scratch, const Weights& weights) {
    for (int i = thread_id(); i < weights.codebook_words / 4; i += block_threads())
        ((Words4*)scratch)[i] = in_global_memory((const Words4*)weights.codebook)[i];
    return (const u32*)scratch;
}
