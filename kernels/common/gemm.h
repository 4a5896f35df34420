// What the two kinds of matrix product over a prompt chunk share.
//
// A block makes GEMM_ROWS outputs for each of GEMM_VECTORS vectors, 128 columns a step. Each thread unpacks one row
// into shared memory, in one form for all formats, and each warp multiplies its own 32 rows by all the vectors.
#pragma once
#include "../tiles/tiles.h"
#include "arithmetic.h"
#include "formats.h"

enum { STEP = 128, ROW_TILES = 2, VECTOR_TILES = GEMM_VECTORS / 16 };

typedef TileSums<float> WarpSums[ROW_TILES][VECTOR_TILES];

DEVICE int part_index(const GemmArgs& args, int block) {
    int index = 0;
    while (block >= args.parts[index].end_block) index++;
    return index;
}

// One block's share. Grid x counts each matrix's groups of rows in turn, and grid y the tiles of vectors.
struct GemmJob {
    const ProjectPart& part;
    // The tile that holds this thread's row.
    const u8* tile;
    int first_row, first_output, vectors;

    DEVICE GemmJob(const GemmArgs& args) : part(args.parts[part_index(args, block_x())]) {
        u64 data = (u64)part.weights.data;
        first_row = (block_x() - part.end_block + divide_up(part.weights.rows, GEMM_ROWS)) * GEMM_ROWS;
        first_output = block_y() * GEMM_VECTORS;
        vectors = lesser(args.vectors - first_output, GEMM_VECTORS);
        if (const ChunkRouting& routing = args.routing; routing.tiles) {
            int index = routing.first_tiles[args.first_expert] + block_y();
            vectors = 0;
            if (index >= routing.first_tiles[args.end_expert]) return;
            ExpertTile routed = routing.tiles[index];
            u64 place = (u64)routing.places[routed.expert];
            data += place;
            first_output = routed.first_output;
            vectors = place ? routed.vectors : 0;
        }
        tile =
            (const u8*)data + lesser(first_row + thread_id(), part.weights.rows - 1) / TILE * part.weights.tile_bytes;
    }

    // Where each vector starts in the input. Those past the last repeat it.
    DEVICE void find_inputs(i64* inputs, const GemmArgs& args) const {
        if (thread_id() >= GEMM_VECTORS) return;
        int output = first_output + lesser(thread_id(), vectors - 1);
        inputs[thread_id()] = (i64)(args.gathers ? args.routing.sources[output] : output) * part.weights.columns;
    }

    DEVICE void store(const WarpSums& sums) const {
        int own_row = first_row + 32 * warp_id() + tile_row(0), rows = part.weights.rows;
#pragma unroll
        for (int i = 0; i < VECTOR_TILES * LANE_VECTORS; i++) {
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

// Starts copying one step of every vector. A row in shared memory has 16 bytes to spare, which staggers the banks.
template <class Value>
DEVICE void stage_vectors(u8* to, const Value* x, const i64* inputs, int vectors, int first, int columns) {
    constexpr int PER_PIECE = 16 / sizeof(Value), PIECES = STEP / PER_PIECE;
    int column = first + thread_id() % PIECES * PER_PIECE;
#pragma unroll
    for (int vector = thread_id() / PIECES; vector < GEMM_VECTORS; vector += GEMM_ROWS / PIECES) {
        if (vector / 16 * 16 >= vectors) break;
        Words4* piece = (Words4*)to + vector * (PIECES + 1) + thread_id() % PIECES;
        if (column < columns) copy_async(piece, (const Words4*)(x + inputs[vector] + column));
        else *piece = {};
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
