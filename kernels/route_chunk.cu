// Routes a chunk's rows and sorts them by expert, so that each expert's matmul has its vectors side by side.
//
// It is a counting sort in three launches: choose and count, turn the counts into offsets and tiles, and place each
// choice. The order within an expert is left to chance, as no result depends on it. If experts are offloaded, the host
// reads the counts and gives the order of the experts.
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
    int number = thread_id(), count = 0;
    PlacedExpert own = {(u8*)((u64)args.moe.resident + number * args.moe.expert_bytes), number};
    if (number < args.moe.experts) {
        if (args.order) own = load_system(args.order + number);
        count = args.counts[own.expert];
    }
    int tiles = divide_up(count, GEMM_VECTORS), first_output = block_scan(count), first_tile = block_scan(tiles);
    if (number >= args.moe.experts) return;
    if (number == 0) routing.first_outputs[0] = routing.first_tiles[0] = 0;
    routing.first_outputs[number + 1] = first_output + count;
    routing.first_tiles[number + 1] = first_tile + tiles;
    for (int tile = 0; tile < tiles; tile++)
        routing.tiles[first_tile + tile] = {number, first_output + tile * GEMM_VECTORS,
                                            lesser(count - tile * GEMM_VECTORS, GEMM_VECTORS), 0};
    routing.places[number] = own.place;
    args.counts[own.expert] = first_output;
}

// A thread for each choice.
KERNEL(place_rows, 256, 1, ChunkRouteArgs) {
    int index = block_x() * block_threads() + thread_id();
    if (index >= args.moe.rows * args.moe.used) return;
    Choice& choice = args.moe.routing.choices[index];
    choice.output += args.counts[choice.expert];
    args.routing.sources[choice.output] = index / args.moe.used;
}

// Gives the CPU the input of each output that it computes. Grid: pieces of a row, outputs.
KERNEL(send_rows, 256, 1, SendRowsArgs) {
    int column = 4 * (block_x() * block_threads() + thread_id());
    if (column >= args.width) return;
    Floats4 values = load_four(args.from + args.sources[block_y()] * args.width + column);
    store_system((Floats4*)(args.out + block_y() * args.width + column), values);
}
