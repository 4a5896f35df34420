// Where a position's keys and values lie, and which positions a row sees.
#pragma once
#include "arithmetic.h"

DEVICE int kv_bytes(const KvLayer& cache) { return cache.kv_heads * (cache.key_bytes + cache.value_bytes); }

// Where a 4-bit code lies in its word. Neighbours are 16 bits apart, so that one mask makes a pair of halves of them.
DEVICE int nibble_shift(int column) { return (column & 1) * 16 + (column & 6) * 2; }

DEVICE const KvPage& page_of(const KvLayer& cache, int slot, u32 position) {
    return cache.pages[slot * cache.pages_per_slot + position / PAGE_POSITIONS];
}

DEVICE u8* kv_at(const KvLayer& cache, int slot, u32 position) {
    if (cache.window) return (u8*)state_of(cache.state, slot) + position % cache.ring * kv_bytes(cache);
    return page_of(cache, slot, position).entries + cache.entries_offset + position % PAGE_POSITIONS * kv_bytes(cache);
}

// The one place in VRAM where an entry from RAM may have a copy.
struct Line {
    LineTag* tag;
    u8* copy;
    // What the tag says while the copy is there.
    u32 wanted;

    DEVICE Line(const AttentionArgs& args, int slot, u32 position) {
        u32 index = (slot * args.lines.slot_step + position) % args.lines.count;
        tag = args.lines.tags + index;
        copy = args.lines.entries + (i64)index * kv_bytes(args.cache);
        wanted = slot * args.cache.pages_per_slot * PAGE_POSITIONS + position + 1;
    }

    DEVICE bool has_copy() const { return tag->position == wanted; }
};

DEVICE const u8* nearest_copy(const AttentionArgs& args, int slot, int position) {
    if (args.lines.tags)
        if (Line line(args, slot, position); line.has_copy()) return line.copy;
    return kv_at(args.cache, slot, position);
}

// A page holds the keys of the blocks that end in it, interleaved four values at a time.
struct BlockKey {
    Floats4* first;
    int stride;

    DEVICE BlockKey(const AttentionArgs& args, int slot, int block) {
        const KvLayer& cache = args.cache;
        int size = args.indexer.block, last = block * size + size - 1;
        u8* keys = in_global_memory(page_of(cache, slot, last).block_keys) + cache.block_keys_offset;
        first = (Floats4*)keys + last % PAGE_POSITIONS / size;
        stride = divide_up(PAGE_POSITIONS, size);
    }

    DEVICE Floats4& operator[](int quad) const { return first[quad * stride]; }
};

// Whether a row has more complete blocks than it may attend to.
DEVICE bool is_sparse(const Indexer& indexer, int position) {
    return indexer.query && (position + 1) / indexer.block > indexer.chosen_blocks;
}

// How many positions the row at `position` sees.
DEVICE int positions_seen(const AttentionArgs& args, int position) {
    const Indexer& indexer = args.indexer;
    if (is_sparse(indexer, position)) return indexer.chosen_blocks * indexer.block + (position + 1) % indexer.block;
    return args.cache.window ? lesser(position + 1, args.cache.window) : position + 1;
}

// One of those, for the row at `position` that is number `row` in the launch.
DEVICE int position_seen(const AttentionArgs& args, int row, int position, int index) {
    const Indexer& indexer = args.indexer;
    if (!is_sparse(indexer, position)) return position + 1 - positions_seen(args, position) + index;
    int rank = index / indexer.block;
    int block = rank < indexer.chosen_blocks ? indexer.chosen[row * indexer.chosen_blocks + rank]
                                             : (position + 1) / indexer.block;
    return index + (block - rank) * indexer.block;
}

// The floats from one head's query to the next.
DEVICE int query_stride(const AttentionArgs& args) { return args.key_width + (args.gated ? args.value_width : 0); }

// The values that make a score: those of the key and, with a latent query, then those of the value.
DEVICE int scored_width(const AttentionArgs& args) {
    return args.key_width + (args.latent_query ? args.value_width : 0);
}

// Four of a head's queries for those, or zeros past them. `head` counts over all rows.
DEVICE Floats4 four_queries(const AttentionArgs& args, i64 head, int column) {
    if (column < args.key_width) return load_four(args.query + head * query_stride(args) + column);
    if (column >= scored_width(args)) return {};
    return load_four(args.latent_query + head * args.value_width + column - args.key_width);
}

// Where one of them lies in a KV head's entry: in the record of `width` values that starts after `offset` bytes.
struct ScoredColumn {
    int offset, column, width;

    DEVICE ScoredColumn(const AttentionArgs& args, int scored) {
        bool in_value = args.latent_query && scored >= args.key_width;
        offset = in_value ? args.cache.key_bytes : 0;
        column = scored - (in_value ? args.key_width : 0);
        width = in_value ? args.value_width : args.key_width;
    }
};
