// Where attention cells and block keys lie, and which cells a row sees.
#pragma once
#include "arithmetic.h"

DEVICE u8* page_of(const CellCache& cache, int slot, int position) {
    return cache.pages[slot * cache.pages_per_slot + position / (int)PAGE_CELLS];
}

// The value's record lies `PAGE_CELLS` records further on.
DEVICE u8* key_record(const CellCache& cache, int slot, int kv_head, int position) {
    return page_of(cache, slot, position) + cache.offset +
           (2 * kv_head * (int)PAGE_CELLS + position % (int)PAGE_CELLS) * cache.record_bytes;
}

// A page holds the keys of the blocks that end in it, interleaved four values at a time.
struct BlockKey {
    Floats4* first;
    int stride;

    DEVICE BlockKey(const AttentionArgs& args, int slot, int block) {
        int size = args.indexer.block, last = block * size + size - 1;
        first =
            (Floats4*)(page_of(args.cache, slot, last) + args.cache.block_keys_offset) + last % (int)PAGE_CELLS / size;
        stride = divide_up(PAGE_CELLS, size);
    }

    DEVICE Floats4& operator[](int quad) const { return first[quad * stride]; }
};

// Whether a row has more complete blocks than it may attend to.
DEVICE bool is_sparse(const Indexer& indexer, int position) {
    return indexer.query && (position + 1) / indexer.block > indexer.chosen_blocks;
}

DEVICE int cells_seen(const Indexer& indexer, int position) {
    return is_sparse(indexer, position) ? indexer.chosen_blocks * indexer.block + (position + 1) % indexer.block
                                        : position + 1;
}
