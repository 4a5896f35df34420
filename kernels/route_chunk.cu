// Routes a chunk's rows and sorts them by expert, so that each expert's matmul has its vectors side by side.
//
// It is a counting sort in three launches: choose and count, turn the counts into offsets and tiles, and place each
// choice. The order within an expert is left to chance, as no result depends on it.
#include "common/router.h"

// A warp for each row. A choice's output is, for now, its place among its expert's.
KERNEL(route_rows, 256, 1, ChunkRouteArgs) {
    const MoeArgs& moe = args.moe;
    int row = block_x() * block_warps() + warp_id();
    if (row >= moe.rows) return;
    u32* shared = dynamic_shared<u32>() + warp_id() * Router::shared_words(moe.experts);
    Router router(moe.rule, moe.logits + (i64)row * moe.experts, shared, moe.experts);
    int own = router.choose(moe.used);
    float weight = router.weight(own, moe.used);
    if (lane_id() < moe.used)
        moe.routing.choices[row * moe.used + lane_id()] = {own, atomic_add(&args.counts[own], 1), own, weight};
}

// One block, with a thread for each expert.
KERNEL(group_rows, 1024, 1, ChunkRouteArgs) {
    const ChunkRouting& routing = args.routing;
    int expert = thread_id(), experts = args.moe.experts, count = expert < experts ? args.counts[expert] : 0;
    int tiles = divide_up(count, GEMM_VECTORS), first_output = block_scan(count), first_tile = block_scan(tiles);
    if (expert >= experts) return;
    if (expert == 0) routing.first_outputs[0] = routing.first_tiles[0] = 0;
    routing.first_outputs[expert + 1] = first_output + count;
    routing.first_tiles[expert + 1] = first_tile + tiles;
    for (int tile = 0; tile < tiles; tile++)
        routing.tiles[first_tile + tile] = {expert, first_output + tile * GEMM_VECTORS,
                                            lesser(count - tile * GEMM_VECTORS, GEMM_VECTORS), 0};
    if (args.moe.resident) routing.places[expert] = args.moe.resident + expert * args.moe.expert_bytes;
    if (args.host_counts) store_system(args.host_counts + expert, count);
}

// A thread for each choice.
KERNEL(place_rows, 256, 1, ChunkRouteArgs) {
    int index = block_x() * block_threads() + thread_id();
    if (index >= args.moe.rows * args.moe.used) return;
    Choice& choice = args.moe.routing.choices[index];
    choice.output += args.routing.first_outputs[choice.expert];
    args.routing.sources[choice.output] = index / args.moe.used;
}
