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
template <Format F> struct Group {
    static constexpr int BYTES = (F == BF16 ? 64 : 34) * TILE;
    Words4 steps[2];
    u32 scales;

    DEVICE void load(const u8* group) {
        u32 g = lane_id() / 4, t = lane_id() % 4;
        const u64* first = (const u64*)(group + (F == BF16 ? 128 * t + 8 * g : 64 * t + 8 * g + 2 * TILE));
#pragma unroll
        for (int i = 0; i < 4; i += F == BF16 ? 1 : 2) {
            u64 rows = load_streaming(first + (F == BF16 ? i / 2 * 8 + i % 2 : 2 * i) * (TILE / 2));
            steps[i / 2].w[i % 2 * 2] = rows, steps[i / 2].w[i % 2 * 2 + 1] = rows >> 32;
        }
        if (F == Q8_0) scales = load_streaming((const u32*)(group + 4 * g));
    }

    // Makes BF16 of the codes, exactly: 128 plus the low seven bits, less 128 or 256. A word's even bytes come first.
    DEVICE void widen() {
        auto pair = [](u32 bytes) {
            return ptx::add_bf16x2((bytes & 0x007f007f) | 0x43004300, (bytes & 0x00800080) | 0xc300c300);
        };
#pragma unroll
        for (int i = 0; i < 4 * (F == Q8_0); i++) {
            u32* words = steps[i / 2].w + i % 2;
            words[2] = pair(words[0] >> 8), words[0] = pair(words[0]);
        }
    }

    // Four activations in that order: their high parts, and then their low ones.
    static DEVICE Words4 split(Floats4 x) {
        auto pair = [](Floats4 x, int n) {
            float first = x.f[F == BF16 ? 2 * n : n], second = x.f[F == BF16 ? 2 * n + 1 : n + 2];
            return byte_permute(as_bits(first), as_bits(second), 0x7632);
        };
        Floats4 low = four([&](int k) { return x.f[k] - as_float(as_bits(x.f[k]) & 0xffff0000); });
        return {{pair(x, 0), pair(x, 1), pair(low, 0), pair(low, 1)}};
    }

    // `x` is this lane's part of its row's first four columns.
    DEVICE void multiply(float (&sums)[4], const u64* x) const {
        float own[4] = {};
#pragma unroll
        for (int s = 0; s < 2; s++) ptx::mma_m16n8k16_bf16(F == BF16 ? sums : own, steps[s], x[8 * s], x[8 * s] >> 32);
#pragma unroll
        for (int i = 0; i < 4 * (F == Q8_0); i++) sums[i] = fused(own[i], half_to_float(scales >> i / 2 * 16), sums[i]);
    }
};

// Column g of an instruction is part g % 2 of row g / 2, so that lane t gets both parts of row t's sums.
template <int Quads> DEVICE const u64* lane_operand(const Words4 (&staged)[ROWS][Quads]) {
    return (const u64*)&staged[lane_id() / 8][lane_id() % 4] + lane_id() / 4 % 2;
}

DEVICE void store_sums(float (&to)[ROWS][TILE], const float (&sums)[4]) {
    *(u64*)&to[lane_id() % 4][lane_id() / 4 * 2] = as_bits(sums[0] + sums[1]) | (u64)as_bits(sums[2] + sums[3]) << 32;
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
    Group<F> groups[4];
    tile += ((stream * width >> 5) + 4 * warp_id()) * Group<F>::BYTES;
#pragma unroll
    for (int i = 0; i < 4; i++) groups[i].load(tile + i * Group<F>::BYTES);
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
            own.staged[n][lane_id()] = Group<F>::split(four([&](int k) { return x[n].f[k] * norm.f[k]; }));
        }
        warp_sync();
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (first == 0) groups[i].widen();
            groups[i].multiply(sums, lane_operand(own.staged) + 16 * i);
        }
        store_sums(own.sums, sums);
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

// The block has two tiles of each stream, and a warp half the columns of one of them.
template <Format F> DEVICE void go_up(const MixArgs& args) {
    SHARED Words4 staged[ROWS][MIX_RANK / 4 + 4];
    SHARED __attribute__((aligned(8))) float sums[MIX_STREAMS][2][2][ROWS][TILE];
    SHARED __attribute__((aligned(16))) float normed[ROWS][MIX_STREAMS][32];
    u32 width = args.norm.group, stream = warp_id() / 4, half = warp_id() % 2, first_group = half * UP_GROUPS;
    int rank = args.up.columns, count = stream < args.streams ? (rank >> 5) - first_group : 0;
    Group<F> groups[UP_GROUPS] = {};
    const u8* tile =
        args.up.data + (stream * (width >> 4) + 2 * block_x() + warp_id() / 2 % 2) * (u32)args.up.tile_bytes;
#pragma unroll
    for (int i = 0; i < UP_GROUPS; i++)
        if (i < count) groups[i].load(tile + (first_group + i) * Group<F>::BYTES);

    // Of each row's four warps, three stage its activations, and the last updates and norms the block's columns.
    static_assert(MIX_RANK <= 3 * 128 && MIX_STREAMS * 8 == 32);
    u32 n = warp_id() / 4, quad = thread_id() % 128, own_stream = lane_id() / 8;
    u32 column = 32 * block_x() + lane_id() % 8 * 4;
    bool updates = quad >= 96 && own_stream < args.streams;
    Floats4 norm = updates ? load_four(args.norm.weight + (own_stream * width + column)) : Floats4{};

#pragma unroll 1
    for (int first = 0; first < args.rows; first += ROWS) {
        await_inputs();
        int row = first + n;
        Floats4 found = {};
        if (row < args.rows && 4 * quad < rank) {
            Floats4 low = add_streams(args, row, 4 * quad);
            staged[n][quad] = Group<F>::split(four([&](int k) { return fast_silu(low.f[k]); }));
        } else if (row < args.rows && updates) {
            float scale = partials_of(args, row, own_stream)[args.partial_floats - 1];
            Floats4 x = residual_at(args, row, own_stream, column);
            *(Floats4*)(args.residual + ((row * args.streams + own_stream) * width + column)) = x;
            found = four([&](int k) { return x.f[k] * scale * norm.f[k]; });
        }
        if (quad >= 96) ((Floats4*)normed[n])[lane_id()] = found;
        block_sync();
        float own[4] = {};
#pragma unroll
        for (int i = 0; i < UP_GROUPS; i++) {
            if (first == 0) groups[i].widen();
            if (i < count) groups[i].multiply(own, lane_operand(staged) + 16 * (first_group + i));
        }
        store_sums(sums[stream][warp_id() / 2 % 2][half], own);
        block_sync();

        // The warp that wrote a row's `normed` is the only one to read it.
        if (quad < 96 || row >= args.rows) continue;
        float mixed = 0;
#pragma unroll
        for (int s = 0; s < MIX_STREAMS; s++) {
            const auto& halves = sums[s][lane_id() / TILE];
            float logit = halves[0][n][lane_id() % TILE] + halves[1][n][lane_id() % TILE];
            mixed = fused(normed[n][s][lane_id()], fast_sigmoid(logit), mixed);
        }
        store_activation(args.x, row * width + 32 * block_x() + lane_id(), mixed * args.inverse_streams);
        warp_sync();
    }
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
KERNEL(mix_up_tiles, 128 * MIX_STREAMS, 1, MixArgs) {
    if (block_x() == grid_x() - 1) write_factors(args, 0, args.rows);
    else if (args.up.format == BF16) mix_tiles::go_up<BF16>(args);
    else mix_tiles::go_up<Q8_0>(args);
}
