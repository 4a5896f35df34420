// The first half of a wide window's mixer, with the bits of mix_tiles.h.
//
// There each tile's block reads a whole stream of every row, which is most of the time when rows are many. Here a block
// has 128 columns of a stream and a warp for each tile, so the residual is read once. A second kernel adds the blocks'
// shares up, in the order in which `mix_down_tiles` adds up its warps.
#pragma once
#include "mix_tiles.h"

namespace mix_wide {
using mix_tiles::Group;
// The block stages SETS sets of rows at once, and each of its first warps two rows.
enum { ROWS = mix_tiles::ROWS, SETS = 8, STAGING_WARPS = SETS * ROWS / 2 };

static_assert(MIX_SHARE_FLOATS == 32 + MIX_RANK + TILE);

// Four spare quads stagger the banks.
typedef Words4 Staged[SETS][ROWS][32 + 4];

// For 128 columns of a row's stream: each lane's squares, and then the sums of the tiles.
DEVICE float* share_of(const MixArgs& args, u32 row, u32 stream, u32 piece) {
    return args.shares + ((row * args.streams + stream) * (args.norm.group >> 7) + piece) * MIX_SHARE_FLOATS;
}

DEVICE void stage(const MixArgs& args, Staged& staged, int first, Floats4 norm) {
    int own = 2 * warp_id();
    if (warp_id() >= STAGING_WARPS || first + own >= args.rows) return;
    Floats4 x[2];
#pragma unroll
    for (int n = 0; n < 2; n++)
        x[n] = residual_at(args, lesser(first + own + n, args.rows - 1), block_y(), 128 * block_x() + 4 * lane_id());
#pragma unroll
    for (int n = 0; n < 2; n++) {
        if (first + own + n >= args.rows) break;
        share_of(args, first + own + n, block_y(), block_x())[lane_id()] = dot(x[n], x[n], 0);
        staged[own / ROWS][own % ROWS + n][lane_id()] =
            mix_tiles::split(four([&](int k) { return x[n].f[k] * norm.f[k]; }));
    }
}
}  // namespace mix_wide

// Grid: pieces of a stream, streams. A warp for each tile of the highest rank, and one for `inject`.
KERNEL(mix_down_wide, 32 * (MIX_RANK / TILE + 1), 1, MixArgs) {
    using namespace mix_wide;
    SHARED Staged staged;
    u32 column = block_y() * args.norm.group + 128 * block_x();
    int output = TILE * warp_id();
    bool injects = output >= args.down.rows, has_tile = output < args.down.rows + args.inject.rows;
    bool is_bf16 = (injects ? args.inject.format : args.down.format) == BF16;
    const u8* tile = injects ? args.inject.data : args.down.data + warp_id() * (u32)args.down.tile_bytes;
    // The warps may differ in format, but they must meet at the same barriers.
    Group groups[4] = {};
#pragma unroll
    for (u32 i = 0, number = column / 32; i < 4; i++, number++)
        if (has_tile) is_bf16 ? groups[i].load<BF16>(tile, number) : groups[i].load<Q8_0>(tile, number);
    Floats4 norm = load_four(args.norm.weight + column + 4 * lane_id());
    await_inputs();

#pragma unroll 1
    for (int first = 0; first < args.rows; first += SETS * ROWS) {
        if (first > 0) block_sync();
        stage(args, staged, first, norm);
        block_sync();
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (first == 0 && !is_bf16) groups[i].widen<Q8_0>();
#pragma unroll 2
        for (int set = 0; has_tile && set < SETS && first + ROWS * set < args.rows; set++) {
            float sums[4] = {};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const u64* x = mix_tiles::lane_operand(staged[set]) + 16 * i;
                is_bf16 ? groups[i].multiply<BF16>(sums, x) : groups[i].multiply<Q8_0>(sums, x);
            }
            if (int row = first + ROWS * set + lane_id() % 4; row < args.rows)
                mix_tiles::store_sums(share_of(args, row, block_y(), block_x()) + 32 + output, sums);
        }
    }
}

// Grid: streams, rows. A thread for each float of a share.
KERNEL(mix_add_shares, (MIX_SHARE_FLOATS + 31) / 32 * 32, 1, MixArgs) {
    SHARED float scale;
    await_inputs();
    int output = thread_id() - 32;
    bool is_used = output < args.partial_floats - 4;
    const float* share = mix_wide::share_of(args, block_y(), block_x(), 0) + thread_id();
    float parts[MIX_WIDTH / 128] = {}, sum = 0;
#pragma unroll
    for (int piece = 0; piece < MIX_WIDTH / 128; piece++)
        if (is_used && 128 * piece < args.norm.group) parts[piece] = share[piece * MIX_SHARE_FLOATS];
#pragma unroll
    for (float part : parts) sum += part;
    float* partials = partials_of(args, block_y(), block_x());
    if (warp_id() == 0) {
        float found = fast_inverse_root(fused(warp_sum(sum), args.inverse_width, args.norm.epsilon));
        if (lane_id() == 0) partials[args.partial_floats - 1] = scale = found;
    }
    block_sync();
    if (output >= 0 && is_used) partials[output] = sum * scale * args.inverse_streams;
}
