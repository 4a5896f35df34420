// What the matmuls of a chunk's halves with expanded weights share. `expand` has turned the dense weights into plain
// halves, so with nothing left to unpack, a block copies a few steps ahead of its matmuls.
#pragma once
#include "gemm.h"

// One block's share. Grid: groups of vectors; each matrix's groups of rows one after another. In that order the vectors
// stay in the cache, and the weights are read once.
//
// A step's lines in shared memory are the weights' rows and then the vectors. Those past the last are not copied,
// as their sums are not stored. A thread copies one piece of 16 bytes from some of the lines.
template <int Rows, int Vectors, int Columns, int Threads> struct ExpandedJob {
    static constexpr int PIECES = Columns / 8, LINES = Rows + Vectors;
    static constexpr int LINES_AT_ONCE = Threads / PIECES, COPIES = LINES / LINES_AT_ONCE;

    const GemmArgs& args;
    const ProjectPart& part;
    int rows, steps, first_row, first_vector, line, piece;
    // The matrix's rows between two of this thread's lines.
    int row_step = LINES_AT_ONCE;
    // What is copied next: this thread's first pieces, the lines from those on, and the steps before the rows end.
    const u8 *weights, *x;
    int rows_left, vectors_left, steps_left;
    u32 line_bytes;
    bool has_rests;

    DEVICE ExpandedJob(const GemmArgs& args) : args(args), part(args.parts[part_index(args, block_y())]) {
        first_row = first_row_of(part, block_y(), Rows);
        first_vector = block_x() * Vectors;
        start();
    }

    // For any grid: a run of LINES_AT_ONCE rows in every `row_step` of the first matrix.
    DEVICE ExpandedJob(const GemmArgs& args, int first_row, int row_step, int first_vector)
        : args(args), part(args.parts[0]), first_row(first_row), first_vector(first_vector), row_step(row_step) {
        start();
    }

    DEVICE void start() {
        rows = part.weights.rows;
        line = (u32)thread_id() / PIECES;
        piece = (u32)thread_id() % PIECES;
        rows_left = rows - first_row - line;
        vectors_left = args.vectors - first_vector - line;
        line_bytes = 2 * part.weights.columns;
        has_rests = args.rests;
        start_rows(args.x.halves);
        steps = steps_left << has_rests;
    }

    DEVICE void start_rows(const u16* halves) {
        weights = part.weights.data + (u64)(first_row + line) * line_bytes + 16 * piece;
        x = (const u8*)halves + (u64)(first_vector + line) * line_bytes + 16 * piece;
        steps_left = line_bytes / (2 * Columns);
    }

    DEVICE float scale(int vector) const {
        return in_global_memory(args.x.half_scales)[lesser(vector, args.vectors - 1)];
    }

    // Lists one of the next step's shares of copies. `to` is the place of this thread's first piece.
    template <int Stride, int Shares, class Copy> DEVICE void list(u8* to, int share, Copy copy) {
        // Or each line's offset would get a register of its own.
        pin_in_register(line_bytes);
#pragma unroll
        for (int i = share; i < COPIES; i += Shares) {
            bool is_row = i * LINES_AT_ONCE < Rows;
            int below = is_row ? i * row_step : i * LINES_AT_ONCE - Rows;
            const u8* from = (is_row ? weights : x) + (u64)(u32)below * line_bytes;
            if (below < (is_row ? rows_left : vectors_left))
                copy(i, (Words4*)(to + i * LINES_AT_ONCE * Stride), (const Words4*)from);
        }
    }

    // Starts such a share.
    template <int Stride, int Shares> DEVICE void copy(u8* to, int share) {
        list<Stride, Shares>(to, share, [](int, Words4* to, const Words4* from) { copy_past_cache(to, from); });
        if (share == Shares - 1) end_step();
    }

    // Copies a whole step while `work` is done.
    template <int Stride, class Work> DEVICE void copy_step_during(u8* to, Work work) {
        copy_during<COPIES>([&](auto copy) { list<Stride, 1>(to, 0, copy); }, work);
        end_step();
    }

    // With rests, the weights come round twice.
    DEVICE void end_step() {
        group_copies();
        weights += 2 * Columns;
        x += 2 * Columns;
        if (--steps_left) return;
        if (has_rests) start_rows(args.rests);
        else rows_left = vectors_left = 0;
        has_rests = false;
    }
};

#define TILE_KERNEL(name, min_blocks, T, multiply)                                               \
    KERNEL(name, 32 * T.rows / T.warp_rows * T.vectors / T.warp_vectors, min_blocks, GemmArgs) { \
        multiply<T.rows, T.vectors, T.columns, T.stages, T.warp_rows, T.warp_vectors>(args);     \
    }
