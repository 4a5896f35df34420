// The elementwise steps between a chunk's matmuls. Each reads f32 outputs and writes the next matmul's input.
//
// `activate` makes [vectors][width] hidden values of the gate and up outputs. `add_expert_biases` follows a matmul
// of routed experts that have biases.
#include "common/vectors.h"

// Any grid; a warp takes a vector at a time.
KERNEL(activate, 32 * ACTIVATE_VECTORS, 1, ActivateArgs) {
    int first = args.bounds[0] ? *args.bounds[0] : 0, end = args.bounds[1] ? *args.bounds[1] : args.vectors;
    int step = grid_x() * ACTIVATE_VECTORS;
    for (int vector = first + block_x() * ACTIVATE_VECTORS + warp_id(); vector < end; vector += step) {
        i64 start = (i64)vector * args.width, up_start = (i64)vector * args.up_stride;
        store_vector<Warp>(args.out, vector, args.width, [&](int i) {
            Floats4 gate = load_four(args.gate + start + i),
                    up = args.up ? load_four(args.up + up_start + i) : Floats4{{1, 1, 1, 1}};
            return four([&](int k) { return hidden_value(args.activation, args.scale * gate.f[k], up.f[k]); });
        });
    }
}

// Grid: pieces of an output, tiles of vectors, parts.
KERNEL(add_expert_biases, 256, 1, GemmArgs) {
    const ChunkRouting& routing = args.routing;
    const ProjectPart& part = args.parts[block_z()];
    int index = routing.first_tiles[args.first_expert] + block_y(), row = 4 * (block_x() * block_threads() + thread_id());
    if (index >= routing.first_tiles[args.end_expert] || row >= part.weights.rows) return;
    ExpertTile tile = routing.tiles[index];
    const u8* place = routing.places[tile.expert];
    if (!place) return;
    Floats4 bias = load_four((const float*)(place + (u64)part.weights.data + part.weights.bias_offset) + row);
#pragma unroll 4
    for (int vector = tile.first_output; vector < tile.first_output + tile.vectors; vector++) {
        Floats4& sums = *(Floats4*)(part.out + (i64)vector * part.weights.rows + row);
        sums = four([&](int k) { return sums.f[k] + bias.f[k]; });
    }
}
