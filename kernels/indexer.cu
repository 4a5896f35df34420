// Sparse attention's indexer: chooses the blocks of positions that each row attends to.
//
// Each complete block has one key. A row's score for a block is the sum, over the indexer's heads, of the positive part
// of query times key. The scores are [rows][max_blocks], and the chosen blocks [rows][chosen_blocks], in rising order.
#include "common/kv_cache.h"
#include "common/select.h"
#include "tiles/tiles.h"

// For a window, in f32. Grid: any number of blocks, which take 32 keys at a time; groups of rows. Each warp has its own
// row, so the rows of a conversation find each other's keys in the first-level cache.
KERNEL(score_blocks, 128, 1, AttentionArgs) {
    await_inputs();
    const Indexer& indexer = args.indexer;
    int row = block_y() * block_warps() + warp_id(), quads = indexer.head_width / 4;
    if (row >= args.rows) return;
    PassRow place = args.pass.rows[args.first_row + row];
    int blocks = (place.position + 1) / indexer.block, first = 32 * block_x();
    if (!is_sparse(indexer, place.position) || first >= blocks) return;

    int given = indexer.heads * quads, padded = divide_up(indexer.heads, 4) * 4 * quads;
    Floats4* queries = dynamic_shared<Floats4>() + warp_id() * padded;
#pragma unroll 4
    for (int i = lane_id(); i < padded; i += 32) {
        if (i < given) queries[i] = ((const Floats4*)indexer.query)[(i64)(args.first_row + row) * given + i];
        else queries[i] = {};
    }
    warp_sync();

    for (int block = first + lane_id(); block < blocks; block += 32 * grid_x()) {
        BlockKey key(args, place.slot, block);
        float score = 0;
        for (int first_head = 0; first_head < indexer.heads; first_head += 4) {
            float dots[4] = {};
#pragma unroll 16
            for (int quad = 0; quad < quads; quad++) {
                Floats4 values = key[quad];
#pragma unroll
                for (int head = 0; head < 4; head++)
                    dots[head] = dot(queries[(first_head + head) * quads + quad], values, dots[head]);
            }
#pragma unroll
            for (int head = 0; head < 4; head++) score += greater(0.0f, dots[head]);
        }
        indexer.scores[row * indexer.max_blocks + block] = score;
    }
}

// For a chunk of one conversation, on the matrix units. Grid: groups of SCORE_KEYS keys; groups of SCORE_ROWS rows.
// A warp keeps 32 keys in its registers while the rows go by, sixteen at a time.
KERNEL(score_tiles, SCORE_KEYS, 2, AttentionArgs) {
    enum { KEY_TILES = 2, STEPS = SCORE_WIDTH / 16 };
    const Indexer& indexer = args.indexer;
    int first_row = block_y() * SCORE_ROWS, end_row = lesser(args.rows, first_row + SCORE_ROWS);
    PassRow last = args.pass.rows[args.first_row + end_row - 1];
    int blocks = (last.position + 1) / indexer.block, first_key = block_x() * SCORE_KEYS + 32 * warp_id();
    int quads = indexer.head_width / 4;
    if (!is_sparse(indexer, last.position) || first_key >= blocks) return;

    // Past a head's width the queries repeat, and meet zeros.
    auto quad_in_head = [&](int step, int q) { return 4 * step + first_quad() + q; };
    VectorTile keys[KEY_TILES][STEPS];
#pragma unroll
    for (int n = 0; n < KEY_TILES; n++) {
        auto key = [&](int i) {
            return BlockKey(args, last.slot, lesser(first_key + 16 * n + supplied_vector(i), blocks - 1));
        };
#pragma unroll
        for (int step = 0; step < STEPS; step++)
            keys[n][step] = vectors_of([&](int i, int q) {
                Quad quad = as_quad(key(i)[lesser(quad_in_head(step, q), quads - 1)]);
                return quad_in_head(step, q) < quads ? quad : Quad{};
            });
    }

    for (int row = first_row; row < end_row; row += 16) {
        TileSums<float> scores[KEY_TILES] = {};
        for (int head = 0; head < indexer.heads; head++) {
            TileSums<float> dots[KEY_TILES] = {};
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                RowTile queries = rows_of([&](int r, int q) {
                    i64 index = (i64)(args.first_row + lesser(row + tile_row(r), end_row - 1)) * indexer.heads + head;
                    const Floats4* query = (const Floats4*)indexer.query + index * quads;
                    return as_quad(query[lesser(quad_in_head(step, q), quads - 1)]);
                });
#pragma unroll
                for (int n = 0; n < KEY_TILES; n++) add_halves(dots[n], queries, keys[n][step]);
            }
#pragma unroll
            for (int n = 0; n < KEY_TILES; n++)
                each_tile_sum([&](int r, int v) { scores[n][r][v] += greater(0.0f, dots[n][r][v]); });
        }
        // A row has room for whole groups of keys, and reads no score past its own last block.
#pragma unroll
        for (int n = 0; n < KEY_TILES; n++)
            each_tile_sum([&](int r, int v) {
                if (v % 2 || row + tile_row(r) >= end_row) return;
                float* pair = indexer.scores + (row + tile_row(r)) * indexer.max_blocks + first_key + 16 * n;
                *(u64*)(pair + tile_vector(v)) = as_bits(scores[n][r][v]) | (u64)as_bits(scores[n][r][v + 1]) << 32;
            });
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
    select_highest<8>(
        (position + 1) / indexer.block, indexer.chosen_blocks, [&](int block) { return as_bits(scores[block]) << 1; },
        [&](int place, int block) { chosen[place] = block; });
}
