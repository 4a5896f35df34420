// The mixer of mix.cu on NVIDIA's matrix units, for BF16 and Q8_0 weights and sizes up to those of args.h.
//
// A mixer's time goes into instructions and not into its few megabytes, so these kernels have as few as can be. Each
// warp loads all its weights at once, straight into fragments of BF16. The rows go by four at a time. Each activation
// is a high and a low BF16 part, which keeps 16 of its bits, and these are the eight columns of an instruction.
#pragma once
#include "formats.h"
#include "mixer.h"

namespace mix_tiles {
enum { ROWS = 4, UP_GROUPS = MIX_RANK / 64 };

// 32 columns of a tile. Lane (g, t) has rows 2g and 2g + 1, and the four columns from 16s + 4t on in step s.
struct Group {
    Words4 steps[2];
    u32 scales;

    template <Format F> DEVICE void load(const u8* tile, u32 number) {
        u32 g = lane_id() / 4, t = lane_id() % 4;
        const u8* group = tile + number * ((F == BF16 ? 64 : 34) * TILE);
        const u64* first = (const u64*)(group + (F == BF16 ? 128 * t + 8 * g : 64 * t + 8 * g + 2 * TILE));
#pragma unroll
        for (int i = 0; i < 4; i += F == BF16 ? 1 : 2) {
            u64 rows = load_streaming(first + (F == BF16 ? i / 2 * 8 + i % 2 : 2 * i) * (TILE / 2));
            steps[i / 2].w[i % 2 * 2] = rows, steps[i / 2].w[i % 2 * 2 + 1] = rows >> 32;
        }
        if (F == Q8_0) scales = load_streaming((const u32*)(group + 4 * g));
    }

    // Makes BF16 of the codes, exactly: 128 plus the low seven bits, less 128 or 256.
    template <Format F> DEVICE void widen() {
        auto pair = [](u32 word, u32 selector) {
            u32 bytes = byte_permute(word, 0x43434343, selector);
            return ptx::add_bf16x2(bytes & 0xff7fff7f, (bytes & 0x00800080) | 0xc300c300);
        };
#pragma unroll
        for (int i = 0; i < 4 * (F == Q8_0); i++) {
            u32* words = steps[i / 2].w + i % 2;
            words[2] = pair(words[0], 0x4342), words[0] = pair(words[0], 0x4140);
        }
    }

    // `x` is this lane's part of its row's first four columns.
    template <Format F> DEVICE void multiply(float (&sums)[4], const u64* x) const {
        float own[4] = {};
#pragma unroll
        for (int s = 0; s < 2; s++) ptx::mma_m16n8k16_bf16(F == BF16 ? sums : own, steps[s], x[8 * s], x[8 * s] >> 32);
#pragma unroll
        for (int i = 0; i < 4 * (F == Q8_0); i++) sums[i] = fused(own[i], half_to_float(scales >> i / 2 * 16), sums[i]);
    }
};

// Four activations: their high parts, and then their low ones.
DEVICE Words4 split(Floats4 x) {
    auto pair = [](Floats4 x, int n) { return byte_permute(as_bits(x.f[2 * n]), as_bits(x.f[2 * n + 1]), 0x7632); };
    Floats4 low = four([&](int k) { return x.f[k] - as_float(as_bits(x.f[k]) & 0xffff0000); });
    return {{pair(x, 0), pair(x, 1), pair(low, 0), pair(low, 1)}};
}

// Column g of an instruction is part g % 2 of row g / 2, so that lane t gets both parts of row t's sums.
template <int Quads> DEVICE const u64* lane_operand(const Words4 (&staged)[ROWS][Quads]) {
    return (const u64*)&staged[lane_id() / 8][lane_id() % 4] + lane_id() / 4 % 2;
}

// `to` is for the tile's outputs in this lane's row.
DEVICE void store_sums(float* to, const float (&sums)[4]) {
    *(u64*)(to + lane_id() / 4 * 2) = as_bits(sums[0] + sums[1]) | (u64)as_bits(sums[2] + sums[3]) << 32;
}

// What a warp of `mix_down_tiles` has in shared memory. Four spare quads stagger the banks.
struct DownScratch {
    Words4 staged[ROWS][32 + 4];
    alignas(8) float sums[ROWS][TILE];
    float squares[ROWS][32];
};
static_assert(sizeof(DownScratch) == MIX_WARP_BYTES);

// A warp has 128 columns of the stream.
template <Format F> DEVICE void go_down(const MixArgs& args, const u8* tile) {
    u32 stream = block_y(), width = args.norm.group, column = 4 * thread_id();
    Group groups[4];
#pragma unroll
    for (int i = 0; i < 4; i++) groups[i].load<F>(tile, (stream * width >> 5) + 4 * warp_id() + i);
    Floats4 norm = load_four(args.norm.weight + (stream * width + column));
    DownScratch *all = dynamic_shared<DownScratch>(), &own = all[warp_id()];

#pragma unroll 1
    for (int first = 0; first < args.rows; first += ROWS) {
        await_inputs();
        Floats4 x[ROWS];
#pragma unroll
        for (int n = 0; n < ROWS; n++) x[n] = residual_at(args, lesser(first + n, args.rows - 1), stream, column);
        if (first > 0) block_sync();
#pragma unroll
        for (int n = 0; n < ROWS; n++) {
            if (first + n >= args.rows) break;
            own.squares[n][lane_id()] = dot(x[n], x[n], 0);
            own.staged[n][lane_id()] = split(four([&](int k) { return x[n].f[k] * norm.f[k]; }));
        }
        warp_sync();
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (first == 0) groups[i].widen<F>();
            groups[i].multiply<F>(sums, lane_operand(own.staged) + 16 * i);
        }
        store_sums(own.sums[lane_id() % 4], sums);
        block_sync();

#pragma unroll 1
        for (int n = warp_id(); n < lesser<int>(ROWS, args.rows - first); n += block_warps()) {
            float sum = 0, squares = 0;
#pragma unroll 4
            for (int warp = 0; warp < block_warps(); warp++)
                sum += all[warp].sums[n][lane_id() % TILE], squares += all[warp].squares[n][lane_id()];
            float scale = fast_inverse_root(fused(warp_sum(squares), args.inverse_width, args.norm.epsilon));
            float* partials = partials_of(args, first + n, stream);
            if (lane_id() < TILE) partials[block_x() * TILE + lane_id()] = sum * scale * args.inverse_streams;
            if (lane_id() == TILE && block_x() == 0) partials[args.partial_floats - 1] = scale;
        }
    }
}

// For `Sets` times four rows.
template <int Sets> struct UpScratch {
    Words4 staged[Sets][ROWS][MIX_RANK / 4 + 4];
    alignas(16) float normed[Sets][ROWS][MIX_STREAMS][32];
    alignas(8) float sums[Sets][MIX_STREAMS][2][2][ROWS][TILE];
};

// The block has two tiles of each stream, and a warp half the columns of one of them.
template <Format F, int Sets> DEVICE void go_up(const MixArgs& args, UpScratch<Sets>& shared) {
    u32 width = args.norm.group, stream = warp_id() / 4, half = warp_id() % 2, first_group = half * UP_GROUPS;
    int rank = args.up.columns, count = stream < args.streams ? (rank >> 5) - first_group : 0;
    Group groups[UP_GROUPS] = {};
    const u8* tile =
        args.up.data + (stream * (width >> 4) + 2 * block_x() + warp_id() / 2 % 2) * (u32)args.up.tile_bytes;
#pragma unroll
    for (int i = 0; i < UP_GROUPS; i++)
        if (i < count) groups[i].load<F>(tile, first_group + i);

    // Of each row's four warps, three stage its activations, and the last updates and norms the block's columns.
    static_assert(MIX_RANK <= 3 * 128 && MIX_STREAMS * 8 == 32);
    u32 n = warp_id() / 4, quad = thread_id() % 128, own_stream = lane_id() / 8;
    u32 column = 32 * block_x() + lane_id() % 8 * 4;
    bool updates = quad >= 96 && own_stream < args.streams;
    Floats4 norm = updates ? load_four(args.norm.weight + (own_stream * width + column)) : Floats4{};

#pragma unroll 1
    for (int first = 0; first < args.rows; first += Sets * ROWS) {
        await_inputs();
        // All sets are loaded before any is stored, so that their loads are in flight together.
        auto row_of = [&](int set) -> int { return first + ROWS * set + n; };
        auto loaded_row = [&](int set) { return lesser(row_of(set), args.rows - 1); };
        Floats4 found[Sets] = {};
        if (row_of(0) < args.rows && 4 * quad < rank) {
#pragma unroll
            for (int set = 0; set < Sets; set++) found[set] = add_four_streams(args, loaded_row(set), 4 * quad, 0, {});
#pragma unroll
            for (int set = 0; set < Sets; set++)
                shared.staged[set][n][quad] = split(four([&](int k) { return fast_silu(found[set].f[k]); }));
        } else if (row_of(0) < args.rows && updates) {
            float scales[Sets];
#pragma unroll
            for (int set = 0; set < Sets; set++) {
                scales[set] = partials_of(args, loaded_row(set), own_stream)[args.partial_floats - 1];
                if (row_of(set) < args.rows) found[set] = residual_at(args, row_of(set), own_stream, column);
            }
#pragma unroll
            for (int set = 0; set < Sets; set++) {
                Floats4 x = found[set];
                if (row_of(set) < args.rows)
                    *(Floats4*)(args.residual + ((row_of(set) * args.streams + own_stream) * width + column)) = x;
                found[set] = four([&](int k) { return x.f[k] * scales[set] * norm.f[k]; });
            }
        }
#pragma unroll
        for (int set = 0; set < Sets; set++)
            if (quad >= 96) ((Floats4*)shared.normed[set][n])[lane_id()] = found[set];
        block_sync();
        float own[Sets][4] = {};
#pragma unroll
        for (int i = 0; i < UP_GROUPS; i++) {
            if (first == 0) groups[i].widen<F>();
#pragma unroll
            for (int set = 0; set < Sets; set++)
                if (i < count)
                    groups[i].multiply<F>(own[set], lane_operand(shared.staged[set]) + 16 * (first_group + i));
        }
#pragma unroll
        for (int set = 0; set < Sets; set++)
            store_sums(shared.sums[set][stream][warp_id() / 2 % 2][half][lane_id() % 4], own[set]);
        block_sync();

        // With one set, the warp that wrote a row's `normed` is the only one to read it.
        int set = 3 - warp_id() % 4;
        if (set < Sets && row_of(set) < args.rows) {
            float mixed = 0;
#pragma unroll
            for (int s = 0; s < MIX_STREAMS; s++) {
                const auto& halves = shared.sums[set][s][lane_id() / TILE];
                float logit = halves[0][n][lane_id() % TILE] + halves[1][n][lane_id() % TILE];
                mixed = fused(shared.normed[set][n][s][lane_id()], fast_sigmoid(logit), mixed);
            }
            store_activation(args.x, row_of(set) * width + 32 * block_x() + lane_id(), mixed * args.inverse_streams);
        }
        Sets == 1 ? warp_sync() : block_sync();
    }
}

template <int Sets> DEVICE void go_up(const MixArgs& args) {
    SHARED UpScratch<Sets> shared;
    if (block_x() == grid_x() - 1) write_factors(args, 0, args.rows);
    else if (args.up.format == BF16) go_up<BF16>(args, shared);
    else go_up<Q8_0>(args, shared);
}
}  // namespace mix_tiles

// Grid: the tiles of `down` and of `inject`; streams. A thread for every four columns of a stream.
KERNEL(mix_down_tiles, MIX_WIDTH / 4, 1, MixArgs) {
    bool injects = block_x() * TILE >= args.down.rows;
    const u8* tile = injects ? args.inject.data : args.down.data + block_x() * (u32)args.down.tile_bytes;
    if ((injects ? args.inject.format : args.down.format) == BF16) mix_tiles::go_down<BF16>(args, tile);
    else mix_tiles::go_down<Q8_0>(args, tile);
}

// Grid: groups of 32 columns, and one more for the factors.
KERNEL(mix_up_tiles, 128 * MIX_STREAMS, 1, MixArgs) { mix_tiles::go_up<1>(args); }
KERNEL(mix_up_wide, 128 * MIX_STREAMS, 1, MixArgs) { mix_tiles::go_up<4>(args); }
