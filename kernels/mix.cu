// A hyper-connection mixer for a window, with the last branch's addition and the norm folded in.
//
// `down` has few rows and many columns, so blocks share it by slices of columns. A stream's norm is one factor, which
// `mix_up` applies as it adds the slices up. Only `mix_up` writes the residual, when all slices have read it.
#include "common/product.h"

namespace {
DEVICE int partial_floats(const MixArgs& args) { return args.down.rows + args.inject.rows + 1; }

DEVICE float residual_at(const MixArgs& args, int row, int stream, int column) {
    int width = args.norm.group;
    float value = args.residual[(row * args.streams + stream) * width + column];
    return args.branch.y ? fused(branch_factor(args.branch, row, stream), args.branch.y[row * width + column], value) : value;
}

// Output `index` of `down`, or after those of `inject`, over the number of streams.
DEVICE float gather_slices(const MixArgs& args, int row, int index, const float* stream_scales) {
    const float* partial = args.partials + row * args.streams * args.pieces * partial_floats(args) + index;
    float sum = 0;
#pragma unroll 8
    for (int slice = 0; slice < args.streams * args.pieces; slice++)
        sum = fused(partial[slice * partial_floats(args)], stream_scales[slice], sum);
    return sum / args.streams;
}
}  // namespace

// Grid: the tiles of `down` and of `inject`, and one more for the sums of squares; slices; batches of rows.
KERNEL(mix_down, PRODUCT_THREADS, 2, MixArgs) {
    int first_row = block_z() * BATCH, vectors = lesser<int>(BATCH, args.rows - first_row), width = args.norm.group;
    int stream = block_y() / args.pieces, first_column = block_y() % args.pieces * args.piece_width;
    int columns = lesser(args.piece_width, width - first_column), stride = grid_y() * partial_floats(args);
    float* partials = args.partials + first_row * stride + block_y() * partial_floats(args);

    if (block_x() == grid_x() - 1) {
        for (int t = warp_id(); t < vectors; t += block_warps()) {
            float squares = 0;
#pragma unroll 16
            for (int i = lane_id(); i < columns; i += 32) {
                float value = residual_at(args, first_row + t, stream, first_column + i);
                squares = fused(value, value, squares);
            }
            squares = warp_sum(squares);
            if (lane_id() == 0) partials[t * stride + partial_floats(args) - 1] = squares;
        }
        return;
    }

    bool injects = block_x() * TILE >= args.down.rows;
    Weights weights = injects ? args.inject : args.down;
    int tile = block_x() - (injects ? args.down.rows / TILE : 0);
    int group_bytes = (int)weights.tile_bytes / (weights.columns / 32);
    const u8* data = weights.data + tile * weights.tile_bytes + (stream * width + first_column) / 32 * group_bytes;
    weights.columns = columns;
    prefetch(data, columns / 32 * group_bytes);

    const float* norm = args.norm.weight + stream * width + first_column;
    float* totals = dynamic_shared<float>();
    multiply(
        totals, totals + vectors * TILE, weights, 1, vectors, [&](int) { return data; },
        [&](const Stage& stage) {
            auto value = [&](int t, int i) { return residual_at(args, first_row + t, stream, first_column + i) * norm[i]; };
            if (!stage.x.values) return stage_computed(stage, value);
            // The same values, with wide loads that are all in flight together.
            for (int i = 4 * thread_id(); i < stage.stride; i += 4 * block_threads()) {
                bool inside = i < stage.columns;
                int column = first_column + stage.first + (inside ? i : 0);
                Floats4 weight = inside ? *(const Floats4*)(norm + stage.first + i) : Floats4{};
#pragma unroll 1
                for (int first = 0; first < vectors; first += 4) {
                    Floats4 x[4], y[4] = {};
                    float factors[4] = {};
#pragma unroll
                    for (int t = 0; t < 4; t++) {
                        int row = first_row + lesser(first + t, vectors - 1);
                        x[t] = *(const Floats4*)(args.residual + (row * args.streams + stream) * width + column);
                        if (!args.branch.y) continue;
                        y[t] = *(const Floats4*)(args.branch.y + row * width + column);
                        factors[t] = branch_factor(args.branch, row, stream);
                    }
#pragma unroll
                    for (int t = 0; t < 4; t++) {
#pragma unroll
                        for (int k = 0; k < 4; k++) x[t].f[k] = fused(factors[t], y[t].f[k], x[t].f[k]) * weight.f[k];
                        if (first + t < vectors) *(Floats4*)(stage.x.values + (first + t) * stage.stride + i) = x[t];
                    }
                }
            }
        });
    for (int i = thread_id(); i < vectors * TILE; i += block_threads())
        if (tile * TILE + i % TILE < weights.rows) partials[i / TILE * stride + block_x() * TILE + i % TILE] = totals[i];
}

// Grid: groups of 32 columns, batches of rows.
KERNEL(mix_up, PRODUCT_THREADS, 1, MixArgs) {
    int first_row = block_y() * BATCH, vectors = lesser<int>(BATCH, args.rows - first_row), width = args.norm.group;
    int streams = args.streams, slices = streams * args.pieces, column = 32 * block_x() + lane_id();
    auto tile_at = [&](int tile) {
        return args.up.data + (tile / 2 * (width / TILE) + 2 * block_x() + tile % 2) * args.up.tile_bytes;
    };
    for (int stream = 0; stream < streams; stream++) prefetch(tile_at(2 * stream), 2 * args.up.tile_bytes);

    float* totals = dynamic_shared<float>();
    float* scales = totals + 2 * streams * vectors * TILE;
    for (int i = thread_id(); i < vectors * slices; i += block_threads()) {
        int first = first_row * slices + i / args.pieces * args.pieces;
        float squares = 0;
        for (int slice = first; slice < first + args.pieces; slice++)
            squares += args.partials[(slice + 1) * partial_floats(args) - 1];
        scales[i] = inverse_rms(squares, width, args.norm.epsilon);
    }
    block_sync();

    if (block_x() == 0)
        for (int i = thread_id(); i < vectors * args.inject.rows; i += block_threads()) {
            int t = i / streams;
            float logit = gather_slices(args, first_row + t, args.down.rows + i % streams, scales + t * slices);
            args.factors[first_row * streams + i] = 2 * sigmoid(logit);
        }

    multiply(totals, scales + BATCH * slices, args.up, 2 * streams, vectors, tile_at, [&](const Stage& stage) {
        stage_computed(stage, [&](int t, int i) { return silu(gather_slices(args, first_row + t, i, scales + t * slices)); });
    });

    for (int t = warp_id(); t < vectors; t += block_warps()) {
        int row = first_row + t;
        float sum = 0;
        for (int first = 0; first < streams; first += 4) {
            float values[4];
#pragma unroll
            for (int i = 0; i < 4; i++) values[i] = residual_at(args, row, lesser(first + i, streams - 1), column);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int stream = first + i;
                if (stream >= streams) break;
                float normed = values[i] * scales[t * slices + stream * args.pieces] * args.norm.weight[stream * width + column];
                sum = fused(sigmoid(total_of(totals, vectors, t, 32 * stream + lane_id())), normed, sum);
                args.residual[(row * streams + stream) * width + column] = values[i];
            }
        }
        store_activation(args.x, row * width + column, sum / streams);
    }
}
