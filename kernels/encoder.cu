// The steps of a vision encoder between its matmuls, its norms and its flash attention.
//
// A row is a patch, and the four patches of a token stand together. A matmul's input is halves, whose rows may be padded
// with zeros to suit its tiles. Its output is floats that lack their bias, which the next step adds.
#include "common/vectors.h"

namespace {
// Flash attention takes values with so many patches of a column side by side.
enum { RUN = 32 };

struct Place {
    int row, column;

    DEVICE Place(PatchGrid grid, int patch) {
        int across = grid.columns / 2, token_row = quotient(patch / 4, across);
        row = 2 * token_row + patch / 2 % 2;
        column = 2 * (patch / 4 - token_row * across) + patch % 2;
    }
};

// The two entries of the table that a patch lies between along one axis.
struct Between {
    int first, second;
    float share;

    DEVICE Between(int place, int count, int side) {
        float exact = (float)(place * (side - 1)) / (float)(count - 1);
        first = (int)exact, second = lesser(first + 1, side - 1), share = exact - (float)first;
    }

    template <class Value> DEVICE float blend(Value value) const {
        return value(first) * (1 - share) + value(second) * share;
    }
};

// With formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of erf.
DEVICE float erf_gelu(float x) {
    float t = 1 / (1 + 0.2316419f * greater(x, -x));
    float series = t * (0.2548296f + t * (-0.28449674f + t * (1.4214138f + t * (-1.453152f + t * 1.0614054f))));
    float tail = 0.5f * series * fast_exp(-0.5f * x * x);
    return x * (x < 0 ? tail : 1 - tail);
}

DEVICE float tanh_gelu(float x) { return x * fast_sigmoid(1.5957692f * fused(x, 0.044715f * (x * x), x)); }
}  // namespace

// Grid: patches.
KERNEL(resize_positions, 1024, 1, PositionArgs) {
    Place place(args.grid, block_x());
    Between rows(place.row, args.grid.rows, args.side), columns(place.column, args.grid.columns, args.side);
    for (int i = thread_id(); i < args.width; i += block_threads())
        args.out[(i64)block_x() * args.width + i] = rows.blend([&](int row) {
            return columns.blend(
                [&](int column) { return half_to_float(args.table[(i64)(row * args.side + column) * args.width + i]); });
        });
}

// Grid: patches.
KERNEL(cut_patches, 1024, 1, PatchArgs) {
    Place place(args.grid, block_x());
    int side = args.side, image_width = args.grid.columns * side;
    const u8* corner = args.pixels + 3 * side * ((i64)place.row * image_width + place.column);
    store_vector<Block>(args.out, block_x(), args.padded, [&](int first) {
        return four([&](int k) {
            int line = quotient(first + k, side), channel = quotient(line, side);
            if (channel >= 3) return 0.0f;
            float value = corner[3 * ((line - channel * side) * image_width + first + k - line * side) + channel];
            return (value / 255 - args.mean[channel]) / args.deviation[channel];
        });
    });
}

// Turns the queries and keys, and lays them out with the values as `kernels/flash.cu` reads them. What pads a head or
// follows the last patch becomes zeros. Grid: runs of patches, heads.
KERNEL(split_heads, 256, 1, HeadArgs) {
    int width = args.heads * args.head_width, half = args.head_width / 2, quarter = half / 2;
    int first_patch = RUN * block_x(), patches = args.grid.rows * args.grid.columns;
    i64 start = ((i64)block_y() * args.capacity + first_patch) * args.padded;
    // The parts are 0 for queries, 1 for keys and 2 for values.
    auto value = [&](int patch, int part, int column) {
        int index = part * width + block_y() * args.head_width + column;
        return patch < patches && column < args.head_width ? args.x[(i64)patch * 3 * width + index] + args.bias[index] : 0;
    };

    for (int i = thread_id(); i < RUN * args.padded; i += block_threads()) {
        int line = quotient(i, args.padded), column = i - line * args.padded, patch = first_patch + line;
        float cosine = 0, sine = 0;
        if (patch < patches && column < args.head_width) {
            Place place(args.grid, patch);
            int pair = column < half ? column : column - half;
            int entry = pair < quarter ? place.row * quarter + pair : (place.column - 1) * quarter + pair;
            cosine = args.rotations[2 * entry], sine = args.rotations[2 * entry + 1];
        }
        int partner = column < half ? column + half : column - half;
        auto turned = [&](int part) {
            return value(patch, part, column) * cosine + value(patch, part, partner) * (column < half ? -sine : sine);
        };
        args.queries[start + i] = float_to_half(turned(0));
        args.keys[start + i] = float_to_half(turned(1));
    }
    for (int i = thread_id(); i < RUN / 8 * args.padded; i += block_threads()) {
        int eighth = quotient(i, args.padded), column = i - eighth * args.padded, patch = first_patch + 8 * eighth;
        auto pair = [&](int k) { return pack_halves(value(patch + k, 2, column), value(patch + k + 1, 2, column)); };
        *(Words4*)(args.values + start + column * RUN + 8 * eighth) = {{pair(0), pair(2), pair(4), pair(6)}};
    }
}

// Divides flash attention's sums, which are in `x`, by their weights. Grid: patches.
KERNEL(join_heads, 1024, 1, HeadArgs) {
    store_vector<Block>(args.out, block_x(), args.heads * args.head_width, [&](int first) {
        int head = quotient(first, args.head_width);
        const float* sums = args.x + ((i64)block_x() * args.heads + head) * (args.padded + 4);
        Floats4 own = load_four(sums + first - head * args.head_width);
        float factor = 1 / sums[args.padded + 1];
        return four([&](int k) { return own.f[k] * factor; });
    });
}

// Grid: vectors.
KERNEL(gelu, 1024, 1, GeluArgs) {
    store_vector<Block>(args.out, block_x(), args.padded, [&](int first) {
        if (first >= args.width) return Floats4{};
        Floats4 x = load_four(args.x + (i64)block_x() * args.width + first), bias = load_four(args.bias + first);
        return four([&](int k) { return args.is_erf ? erf_gelu(x.f[k] + bias.f[k]) : tanh_gelu(x.f[k] + bias.f[k]); });
    });
}
