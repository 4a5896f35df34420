// Chooses the blocks of cells that each row attends to.
#include "common/cells.h"
#include "common/select.h"

// Grid: any number of blocks, which share the keys; rows. A thread scores one key against four heads at a time.
KERNEL(score_blocks, 128, 1, AttentionArgs) {
    await_inputs();
    const Indexer& indexer = args.indexer;
    int row = args.first_row + block_y(), quads = indexer.head_width / 4;
    PassRow place = args.pass.rows[row];
    int blocks = (place.position + 1) / indexer.block, first = block_x() * block_threads();
    if (!is_sparse(indexer, place.position) || first >= blocks) return;

    Floats4* queries = dynamic_shared<Floats4>();
    for (int i = thread_id(); i < divide_up(indexer.heads, 4) * 4 * quads; i += block_threads()) {
        if (i < indexer.heads * quads)
            queries[i] = ((const Floats4*)indexer.query)[(i64)row * indexer.heads * quads + i];
        else queries[i] = {};
    }
    block_sync();

    for (int block = first + thread_id(); block < blocks; block += grid_x() * block_threads()) {
        BlockKey key(args, place.slot, block);
        float score = 0;
        for (int first_head = 0; first_head < indexer.heads; first_head += 4) {
            float dots[4] = {};
#pragma unroll 16
            for (int quad = 0; quad < quads; quad++) {
                Floats4 values = key[quad];
#pragma unroll
                for (int head = 0; head < 4; head++) {
                    Floats4 query = queries[(first_head + head) * quads + quad];
#pragma unroll
                    for (int k = 0; k < 4; k++) dots[head] = fused(query.f[k], values.f[k], dots[head]);
                }
            }
#pragma unroll
            for (int head = 0; head < 4; head++) score += greater(0.0f, dots[head]);
        }
        indexer.scores[block_y() * indexer.max_blocks + block] = score;
    }
}

// Grid: rows.
KERNEL(choose_blocks, 1024, 1, AttentionArgs) {
    await_inputs();
    const Indexer& indexer = args.indexer;
    int position = args.pass.rows[args.first_row + block_x()].position;
    if (!is_sparse(indexer, position)) return;
    const float* scores = indexer.scores + block_x() * indexer.max_blocks;
    int* chosen = indexer.chosen + block_x() * indexer.chosen_blocks;
    // No score is negative, so the sign bit can go, which spreads the keys over twice as many bins.
    select_highest(
        (position + 1) / indexer.block, indexer.chosen_blocks, [&](int block) { return as_bits(scores[block]) << 1; },
        [&](int place, int block) { chosen[place] = block; });
}
