// A hyper-connection mixer for a window, with the last branch's addition and the norm folded in.
//
// `down` has few rows and many columns, so a block takes one tile of it for one stream, and finds that stream's norm on
// the way. `mix_up` adds the streams' shares up. Only it writes the residual, when all blocks have read that.
//
// A quantised `down` can only be cut between its blocks, and a stream may start inside one. Its share then reaches out
// to the enclosing blocks, and meets zeros in the columns that belong to other streams.
#include "common/matmul.h"
#include "common/mixer.h"
#if PTX_ARCH >= 800
#include "common/mix_wide.h"
#endif

namespace {
// Rows whose loads are in flight at once.
enum { IN_FLIGHT = 4 };

// Grid: the tiles of `down` and of `inject`; streams; batches of rows.
template <int Build> DEVICE void go_down(const MixArgs& args) {
    SHARED float squares_of_warp[BATCH][32];
    int first_row = block_z() * args.batch, vectors = lesser(args.batch, args.rows - first_row);
    int stream = block_y(), width = args.norm.group;
    bool injects = block_x() * TILE >= args.down.rows;
    Weights weights = injects ? args.inject : args.down;
    int tile = block_x() - (injects ? args.down.rows >> 4 : 0);

    // The block's share of the matrix starts `lead` columns before the stream.
    constexpr int SLACK = Build == ONLY_FLOATS ? 0 : LARGEST_BLOCK - 1;
    int start = stream * width, lead = start & SLACK;
    const u8* data = weights.data + tile * weights.tile_bytes +
                     ((start - lead) >> 5) * (injects ? args.group_bytes[1] : args.group_bytes[0]);
    weights.columns = lesser((start + width + SLACK) & ~SLACK, weights.columns) - (start - lead);

    auto fill = [&](const Stage& stage) {
#pragma unroll 1
        for (int first = 0; first < vectors; first += IN_FLIGHT) {
            float squares[IN_FLIGHT] = {};
#pragma unroll 1
            for (int column = 4 * thread_id(); column - 4 * lane_id() < stage.padded; column += 4 * block_threads()) {
                bool inside = (u32)(column - lead) < (u32)width;
                int own = inside ? column - lead : 0;
                Floats4 norm = load_four(args.norm.weight + start + own), x[IN_FLIGHT];
#pragma unroll
                for (int n = 0; n < IN_FLIGHT; n++)
                    x[n] = residual_at(args, first_row + lesser(first + n, vectors - 1), stream, own);
#pragma unroll
                for (int n = 0; n < IN_FLIGHT; n++) {
                    if (first + n >= vectors) break;
                    if (!inside) x[n] = {};
                    squares[n] = dot(x[n], x[n], squares[n]);
                    Floats4 weighted = four([&](int k) { return x[n].f[k] * norm.f[k]; });
                    stage.store(first + n, column, weighted, column < stage.padded);
                }
            }
#pragma unroll
            for (int n = 0; n < IN_FLIGHT; n++) squares[n] = warp_sum(squares[n]);
#pragma unroll
            for (int n = 0; n < IN_FLIGHT; n++)
                if (lane_id() == 0) squares_of_warp[first + n][warp_id()] = squares[n];
        }
    };
    Sums sums = multiply<Build>(dynamic_shared<float>(), weights, 1, vectors, [&](int) { return data; }, fill);

#pragma unroll 1
    for (int t = warp_id(); t < vectors; t += block_warps()) {
        float squares = warp_sum(lane_id() < block_warps() ? squares_of_warp[t][lane_id()] : 0);
        float scale = fast_inverse_root(fused(squares, args.inverse_width, args.norm.epsilon));
        float sum = sums.total(t, lane_id() % TILE, lane_id() / TILE, 2);
        sum += shuffle_xor(sum, TILE);
        float* partials = partials_of(args, first_row + t, stream);
        if (lane_id() < TILE) partials[block_x() * TILE + lane_id()] = sum * scale * args.inverse_streams;
        if (lane_id() == TILE && block_x() == 0) partials[args.partial_floats - 1] = scale;
    }
}

// Grid: groups of 32 columns and one more for the factors, batches of rows.
template <int Build> DEVICE void go_up(const MixArgs& args) {
    int first_row = block_y() * args.batch, vectors = lesser(args.batch, args.rows - first_row),
        width = args.norm.group;
    int streams = args.streams, first_column = 32 * block_x();
    float* normed = dynamic_shared<float>();
    auto tile_at = [&](int tile) {
        return args.up.data + ((tile >> 1) * (width >> 4) + 2 * block_x() + (tile & 1)) * args.up.tile_bytes;
    };

    // The last threads, which have least to stage, also update and norm this block's columns.
    auto fill = [&](const Stage& stage) {
        for (int i = block_threads() - 1 - thread_id(); i < vectors * streams * 8; i += block_threads()) {
            int t = quotient(i >> 3, streams), stream = (i >> 3) - t * streams, row = first_row + t,
                column = first_column + 4 * (i & 7);
            float scale = partials_of(args, row, stream)[args.partial_floats - 1];
            Floats4 x = residual_at(args, row, stream, column),
                    norm = load_four(args.norm.weight + stream * width + column);
            *(Floats4*)(args.residual + (row * streams + stream) * width + column) = x;
            ((Floats4*)normed)[i] = four([&](int k) { return x.f[k] * scale * norm.f[k]; });
        }
        stage.compute([&](int t, int i) {
            Floats4 low = add_streams(args, first_row + t, i);
            return four([&](int k) { return fast_silu(low.f[k]); });
        });
    };
    if (block_x() == grid_x() - 1) return write_factors(args, first_row, vectors);
    Sums sums =
        multiply<Build>(normed + vectors * streams * 32, args.up, 2 * streams, vectors, tile_at, fill);

#pragma unroll 1
    for (int i = thread_id(); i < vectors * streams * 32; i += block_threads()) {
        int t = quotient(i >> 5, streams);
        normed[i] *= fast_sigmoid(sums.total(t, i - t * streams * 32));
    }
    block_sync();
#pragma unroll 1
    for (int t = warp_id(); t < vectors; t += block_warps()) {
        float sum = 0;
#pragma unroll 4
        for (int stream = 0; stream < streams; stream++) sum += normed[(t * streams + stream) * 32 + lane_id()];
        store_activation(args.x, (first_row + t) * width + first_column + lane_id(), sum * args.inverse_streams);
    }
}
}  // namespace

#define MIXER(suffix, Build)                                                        \
    KERNEL(mix_down##suffix, MATMUL_THREADS, 1, MixArgs) { go_down<Build>(args); } \
    KERNEL(mix_up##suffix, MATMUL_THREADS, 1, MixArgs) { go_up<Build>(args); }
MIXER(, ANY_FORMAT) MIXER(_floats, ONLY_FLOATS) MIXER(_Q8_0, Q8_0)
