// What the two kinds of matrix product over a prompt chunk share.
//
// A block makes GEMM_ROWS outputs for each of its vectors, GEMM_STEP columns a step. Each thread unpacks one row
// into shared memory, in one form for all formats, and each warp multiplies its own 32 rows by all the vectors.
#pragma once
#include "../tiles/tiles.h"
#include "arithmetic.h"
#include "formats.h"

enum { STEP = GEMM_STEP, ROW_TILES = 2 };

template <int Vectors> using WarpSums = TileSums<float>[ROW_TILES][Vectors / 16];

DEVICE int part_index(const GemmArgs& args, int block) {
    int index = 0;
    while (block >= args.parts[index].end_block) index++;
    return index;
}

// One block's share. Grid x counts each matrix's groups of rows in turn, and grid y the tiles of vectors.
// Routing makes tiles of GEMM_VECTORS, so a narrower block takes a part of one, and a wider one takes several.
template <int Vectors> struct GemmJob {
    static constexpr int PARTS = (GEMM_VECTORS + Vectors - 1) / Vectors;

    const ProjectPart& part;
    // The tile that holds this thread's row.
    const u8* tile;
    int first_row, first_output, vectors;

    DEVICE GemmJob(const GemmArgs& args) : part(args.parts[part_index(args, block_x())]) {
        u64 data = (u64)part.weights.data;
        first_row = (block_x() - part.end_block + divide_up(part.weights.rows, GEMM_ROWS)) * GEMM_ROWS;
        first_output = block_y() * Vectors;
        vectors = lesser(args.vectors - first_output, Vectors);
        if (const ChunkRouting& routing = args.routing; routing.tiles) {
            int index = routing.first_tiles[args.first_expert] + block_y() / PARTS;
            vectors = 0;
            if (index >= routing.first_tiles[args.end_expert]) return;
            ExpertTile routed = routing.tiles[index];
            if constexpr (Vectors > GEMM_VECTORS) {
                if ((index - routing.first_tiles[routed.expert]) % (Vectors / GEMM_VECTORS)) return;
                routed.vectors = routing.first_outputs[routed.expert + 1] - routed.first_output;
            }
            int skipped = block_y() % PARTS * Vectors;
            u64 place = (u64)routing.places[routed.expert];
            data += place;
            first_output = routed.first_output + skipped;
            vectors = place ? lesser(routed.vectors - skipped, Vectors) : 0;
        }
        tile =
            (const u8*)data + lesser(first_row + thread_id(), part.weights.rows - 1) / TILE * part.weights.tile_bytes;
    }

    // A vector's number in the input. Those past the last repeat it.
    DEVICE u32 input(const GemmArgs& args, int vector) const {
        int output = first_output + lesser(vector, vectors - 1);
        return args.gathers ? args.routing.sources[output] : output;
    }

    // Where each vector starts in the input.
    DEVICE void find_inputs(i64* inputs, const GemmArgs& args) const {
        if (thread_id() < Vectors) inputs[thread_id()] = (i64)input(args, thread_id()) * part.weights.columns;
    }

    DEVICE void store(const WarpSums<Vectors>& sums) const {
        int own_row = first_row + 32 * warp_id() + tile_row(0), rows = part.weights.rows;
#pragma unroll
        for (int i = 0; i < Vectors / 16 * LANE_VECTORS; i++) {
            int n = i / LANE_VECTORS, v = i % LANE_VECTORS, vector = 16 * n + tile_vector(v);
            float* out = part.out + (i64)(first_output + vector) * rows + own_row;
#pragma unroll
            for (int j = 0; j < ROW_TILES * LANE_ROWS; j++) {
                int m = j / LANE_ROWS, r = j % LANE_ROWS, below = 16 * m + tile_row(r) - tile_row(0);
                if (vector < vectors && own_row + below < rows) out[below] = sums[m][n][r][v];
            }
        }
    }
};

// Starts copying one step of every vector. A line in shared memory has one piece of padding.
template <int Vectors, class Value>
DEVICE void stage_vectors(u8* to, const Value* x, const i64* inputs, int vectors, int first, int columns) {
    constexpr int PER_PIECE = 16 / sizeof(Value), PIECES = STEP / PER_PIECE;
    int column = first + thread_id() % PIECES * PER_PIECE;
#pragma unroll
    for (int i = 0; i < Vectors; i += GEMM_ROWS / PIECES) {
        int vector = i + thread_id() / PIECES;
        Words4* piece = (Words4*)to + vector * (PIECES + 1) + thread_id() % PIECES;
        const Value* from = x + inputs[vector] + column;
        if (column >= columns) *piece = {};
        else if (i / 16 * 16 < vectors) copy_async(piece, (const Words4*)from);
    }
}

// Copies the format's codebook to `room`.
DEVICE const u32* stage_codebook(void* room, const Weights& weights) {
    for (int i = thread_id(); i < weights.codebook_words / 4; i += block_threads())
        ((Words4*)room)[i] = ((const Words4*)weights.codebook)[i];
    return (const u32*)room;
}

// Takes the span's offset off its codes.
DEVICE void centre_codes(Span& span, int format) {
    if (format != Q2_0 && format != Q4_0 && format != Q5_0) return;
    u32 amount = span.offset;
#pragma unroll
    for (int k = 0; k < 32; k++) span.words[k] = unpack::less(span.words[k], amount);
}
