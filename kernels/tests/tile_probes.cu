// One warp's products of two tiles, through each function of tiles.h.
#include "../tiles/tiles.h"

struct TileArgs {
    u32* out;
    // A tile of rows, then one of vectors.
    const Words4* in;
    u32 value, count;
};

namespace {
enum { STRIDE = 48 };

DEVICE const u8* stage(const TileArgs& args) {
    Words4* tiles = dynamic_shared<Words4>();
    Words4* own = tiles + thread_id() / 2 * (STRIDE / 16) + thread_id() % 2;
#if PTX_ARCH >= 800
    ptx::cp_async(own, args.in + thread_id());
    ptx::cp_async_commit_group();
    // A `value` of 1 asks for a mistake: the copy is not waited for.
    args.value == 1 ? ptx::cp_async_wait_group<1>() : ptx::cp_async_wait_group<0>();
#else
    *own = args.in[thread_id()];
#endif
    block_sync();
    return (const u8*)tiles;
}

template <class T> DEVICE void store(u32* out, const TileSums<T>& sums) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
        int r = i / LANE_VECTORS, v = i % LANE_VECTORS;
        out[16 * tile_row(r) + tile_vector(v & ~1) + v % 2] = bit_cast<u32>(sums[r][v]);
    }
}
}  // namespace

// Three results of 16 rows by 16 vectors: twice the whole product, and that of each half.
KERNEL(probe_byte_tiles, 64, 1, TileArgs) {
    const u8* tiles = stage(args);
    if (thread_id() >= 32) return;
    const u8* vectors = tiles + 16 * STRIDE;
    TileSums<int> twice = {}, low = {}, high = {};
    for (int turn = 0; turn < 2; turn++) add_bytes(twice, load_rows(tiles, STRIDE), load_vectors(vectors, STRIDE));
    add_byte_halves(low, high, load_rows<BY_HALVES>(tiles, STRIDE), load_vectors<BY_HALVES>(vectors, STRIDE));
    store(args.out, twice), store(args.out + 256, low), store(args.out + 512, high);
}

// Two results: twice the product from shared memory, and one more than the product from registers.
KERNEL(probe_half_tiles, 64, 1, TileArgs) {
    const u8* tiles = stage(args);
    if (thread_id() >= 32) return;
    TileSums<float> twice = {};
    for (int turn = 0; turn < 2; turn++)
        add_halves(twice, load_rows(tiles, STRIDE), load_vectors(tiles + 16 * STRIDE, STRIDE));
    store(args.out, twice);

    auto quad = [&](int line, int q) { return ((const Quad*)args.in)[4 * line + first_quad() + q]; };
    TileSums<float> sums;
    each_tile_sum([&](int r, int v) { sums[r][v] = 1; });
    add_halves(sums, rows_of([&](int i, int q) { return quad(tile_row(i), q); }),
               vectors_of([&](int i, int q) { return quad(16 + supplied_vector(i), q); }));
    store(args.out + 256, sums);
    if (thread_id() == 0) args.out[512] = WMMA;
}
