// A window's feed-forward networks: the one that all rows use and the routed experts, each read once.
#include "common/product.h"

namespace {
// One network and up to BATCH of its rows. Grid y is the job and grid z the batch.
struct Job {
    const FfnPart& part;
    // What to add to the part's `data` addresses.
    u64 place = 0;
    u32 rows;
    int first_output = 0, vectors;

    DEVICE Job(const FfnArgs& args) : part(args.parts[block_y() + args.first_job > 0]), rows(~0u >> (32 - args.rows)) {
        if (int group = block_y() + args.first_job - 1; group >= 0) {
            ExpertGroup routed = args.routing.groups[group];
            place = (u64)args.routing.places[group];
            rows = place ? routed.rows : 0;
            first_output = routed.first_output;
        }
        for (int skipped = 0; skipped < block_z() * (int)BATCH; skipped++) rows &= rows - 1;
        first_output += block_z() * BATCH;
        vectors = lesser<int>(BATCH, popcount(rows));
    }

    DEVICE const u8* data(const Weights& weights) const { return (const u8*)((u64)weights.data + place); }
};
}  // namespace

// Grid x: groups of 32 hidden values.
KERNEL(ffn_hidden, PRODUCT_THREADS, 2, FfnArgs) {
    Job job(args);
    const Weights &gate = job.part.gate, &up = job.part.up;
    if (job.vectors == 0 || 32 * block_x() >= gate.rows) return;
    const u8* gates = job.data(gate) + 2 * block_x() * gate.tile_bytes;
    const u8* ups = job.data(up) + 2 * block_x() * up.tile_bytes;
    prefetch(gates, 2 * gate.tile_bytes);
    prefetch(ups, 2 * up.tile_bytes);

    // Tiles 0 and 1 are the gate's, 2 and 3 the up matrix's. In one format, they share their staged vectors.
    float* totals = dynamic_shared<float>();
    int tiles = gate.format == up.format ? 4 : 2, outputs = job.vectors * TILE;
#pragma unroll 1
    for (int first = 0; first < 4; first += tiles) {
        const Weights& weights = first ? up : gate;
        multiply(
            totals + first * outputs, totals + 4 * outputs, weights, tiles, job.vectors,
            [&](int tile) { return (first + tile < 2 ? gates : ups) + tile % 2 * weights.tile_bytes; },
            [&](const Stage& stage) { stage_copy(stage, args.x, gate.columns, 0, job.rows); });
    }
    for (int t = warp_id(); t < job.vectors; t += block_warps()) {
        float hidden = silu(total_of(totals, job.vectors, t, lane_id())) * total_of(totals, job.vectors, t, 32 + lane_id());
        store_activation(job.part.hidden, (job.first_output + t) * gate.rows + 32 * block_x() + lane_id(), hidden);
    }
}

// Grid x: groups of `down_tiles` tiles.
KERNEL(ffn_output, PRODUCT_THREADS, 2, FfnArgs) {
    Job job(args);
    if (job.vectors == 0) return;
    project_tiles(job.part.out, job.part.down, job.data(job.part.down), block_x() * args.down_tiles, args.down_tiles,
                  job.part.hidden, job.first_output, job.vectors, 1);
}
