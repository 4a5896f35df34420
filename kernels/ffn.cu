// A window's feed-forward networks: the dense or shared one, and the routed experts. Each weight is read once.
//
// A job is one network with the rows that use it. In `ffn_hidden` a block makes 32 hidden values of one job from its
// gate and up matrices, which is one group of the quantised input of `ffn_output`. There a block makes some rows of the
// job's output. Outputs stand in the order of the jobs, and `combine` adds each row's up.
//
// If experts may have to cross PCIe, `ffn_hidden` runs twice, and one line of its grid copies. The first time that
// brings their gate and up matrices, while the other lines work on the experts in VRAM. The second time it brings their
// down matrices, while the others work on what has come.
#include "common/whole_rows.h"
#if PTX_ARCH >= 800
#include "common/q2_0_fragments.h"
#endif

namespace {
// One network and its rows. Grid y counts them.
struct Job {
    int group;
    const FfnPart& part;
    // What to add to the part's `data` addresses.
    u64 place = 0;
    int rows, first_output = 0;

    DEVICE Job(const FfnArgs& args, int pass = ALL_JOBS)
        : group(block_y() + args.first_job - 1 - (pass != ALL_JOBS)),
          part(args.parts[group >= 0]), rows(args.rows) {
        if (group < 0) return;
        ExpertGroup routed = args.routing.groups[group];
        place = (u64)args.routing.places[group];
        rows = place && (pass == ALL_JOBS || routed.is_fetched == (pass == ONCE_FETCHED)) ? routed.rows : 0;
        first_output = routed.first_output;
    }

    DEVICE int row(const FfnArgs& args, int output) const {
        return group < 0 ? output : in_global_memory(args.routing.sources)[output];
    }

    DEVICE const u8* data(const Weights& weights) const { return (const u8*)((u64)weights.data + place); }
};

// Copies this pass's matrices of PCIe's share of the missed experts into VRAM.
DEVICE void fetch(const FfnArgs& args) {
    // This fills PCIe 5. More would only delay another micro-batch's reads of its mailbox.
    enum { IN_FLIGHT = 6 };
    await_earlier();
    bool is_first = args.pass == WHILE_FETCHING;
    int down = (u64)args.parts[1].down.weights.data >> 4;
    int start = is_first ? 0 : down, words = is_first ? down : (args.expert_bytes >> 4) - down;
    Fetches fetches = *args.routing.fetches;
    // Sharing PCIe would make both micro-batches late.
    if (thread_id() == 0 && is_first)
        while (fetches.count > 0 && fetches.began - (u32)clock_ns() <= MOST_DELAY_NS) spin_pause();
    block_sync();

    // The blocks take the pieces of all transfers in turns, so that they end together.
    int piece_words = IN_FLIGHT * block_threads(), pieces = divide_up(words, piece_words);
#pragma unroll 1
    for (int i = 0, piece = block_x(); i < fetches.count; i++, piece -= pieces) {
        Transfer transfer = args.routing.transfers[i];
#pragma unroll 1
        for (; piece < pieces; piece += grid_x()) {
            int first = start + piece * piece_words + thread_id(), end = start + words;
            Words4 values[IN_FLIGHT];
#pragma unroll
            for (int n = 0; n < IN_FLIGHT; n++)
                values[n] = load_in_bulk((const Words4*)transfer.from + lesser(first + n * block_threads(), end - 1));
#pragma unroll
            for (int n = 0; n < IN_FLIGHT; n++)
                if (int at = first + n * block_threads(); at < end) ((Words4*)transfer.to)[at] = values[n];
        }
    }
    // The next kernel may start to read its weights as soon as this block has ended.
    device_fence();
    if (!is_first && block_x() + thread_id() == 0) args.routing.fetches->ended = clock_ns();
}

// Grid x: groups of 32 hidden values.
template <int Format> DEVICE void hidden_layer(const FfnArgs& args) {
    if (args.pass != ALL_JOBS && block_y() == 0) return fetch(args);
    if (args.routing.groups) await_inputs();
    Job job(args, args.pass);
    const Weights &gate = job.part.gate, &up = job.part.up;
    if (job.rows == 0 || 32 * block_x() >= gate.rows) return await_inputs();
    const u8* gates = job.data(gate) + 2 * block_x() * gate.tile_bytes;
    const u8* ups = job.data(up) + 2 * block_x() * up.tile_bytes;

    // Tiles 0 and 1 are the gate's, 2 and 3 the up matrix's. In one format, they share their staged vectors.
    auto tile_at = [&](int tile) {
        return tile < 2 ? gates + tile * (u32)gate.tile_bytes : ups + (tile - 2) * (u32)up.tile_bytes;
    };
    auto fill = [&](const Stage& stage) {
        stage.copy(args.x, [&](int t) { return job.row(args, job.first_output + t) * stage.columns; });
    };
#pragma unroll 1
    while (job.rows) {
        int vectors = lesser(args.batch, job.rows);
        Sums gated, lifted;
        if constexpr (Format != ANY_FORMAT) {
#if PTX_ARCH >= 800
            if constexpr (Format == Q2_0)
                gated = q2_0_fragments::multiply(gate.columns, vectors, tile_at(warp_id()), fill);
            else
#endif
                gated = multiply_whole_rows<Format, true>(gate, 4, vectors, tile_at, fill);
            lifted = gated;
            lifted.first = gated.after(2);
        } else {
#pragma unroll 1
            for (int first = 0, tiles = gate.format == up.format ? 4 : 2; first < 4; first += tiles) {
                lifted = multiply<Format>(first ? gated.after(2) : dynamic_shared<float>(), first ? up : gate, tiles,
                                                vectors, [&](int tile) { return tile_at(first + tile); }, fill);
                if (first == 0) gated = lifted, lifted.first = gated.after(2);
            }
        }
#pragma unroll 1
        for (int t = warp_id(); t < vectors; t += block_warps()) {
            auto output = [&](const Sums& sums, const Weights& weights) {
                return with_bias(sums.total(t, lane_id()), weights, job.data(weights), 32 * block_x() + lane_id());
            };
            float hidden = hidden_value(job.part.activation, output(gated, gate), output(lifted, up));
            store_activation(job.part.hidden, (job.first_output + t) * gate.rows + 32 * block_x() + lane_id(), hidden);
        }
        job.rows -= vectors, job.first_output += vectors;
        if (job.rows) block_sync();
    }
}

// Grid x: groups of the down matrix's tiles.
template <int Format> DEVICE void output_layer(const FfnArgs& args) {
    Job job(args);
    const ProjectPart& down = job.part.down;
    TileRun run(down, job.data(down.weights), block_x());
    if (job.rows == 0 || run.rows <= 0) return await_inputs();
#pragma unroll 1
    for (int first = job.first_output, end = first + job.rows; first < end; first += down.batch) {
        auto fill = [&](const Stage& stage) {
            stage.copy(job.part.hidden, [&](int t) { return (first + t) * stage.columns; });
        };
        int vectors = lesser(down.batch, end - first);
        if (first > job.first_output) block_sync();
        if constexpr (Format == ANY_FORMAT) run.store(run.multiply<Format>(vectors, fill), first);
        else run.store(multiply_whole_rows<Format, false>(down.weights, run.tiles, vectors, run, fill), first);
    }
}
}  // namespace

KERNEL(ffn_hidden, MATMUL_THREADS, 1, FfnArgs) { hidden_layer<ANY_FORMAT>(args); }
KERNEL(ffn_output, MATMUL_THREADS, 1, FfnArgs) { output_layer<ANY_FORMAT>(args); }

// The formats that experts usually have. common/whole_rows.h says which lengths of row they take.
#define HIDDEN(F) KERNEL(ffn_hidden_##F, EXPERT_THREADS, 5, FfnArgs) { hidden_layer<F>(args); }
#define OUTPUT(F) KERNEL(ffn_output_##F, EXPERT_THREADS, 5, FfnArgs) { output_layer<F>(args); }
HIDDEN(Q2_0) HIDDEN(Q4_K) HIDDEN(Q5_K) HIDDEN(Q6_K) HIDDEN(Q8_0) HIDDEN(IQ1_S) HIDDEN(IQ1_M)
HIDDEN(IQ2_XXS) HIDDEN(IQ2_XS) HIDDEN(IQ2_S) HIDDEN(IQ3_XXS) HIDDEN(IQ3_S) HIDDEN(IQ4_XS)
HIDDEN(MXFP4) HIDDEN(NVFP4)
OUTPUT(Q2_0) OUTPUT(Q5_1) OUTPUT(Q8_0) OUTPUT(IQ4_NL) OUTPUT(Q4_K) OUTPUT(Q5_K) OUTPUT(Q6_K)
OUTPUT(MXFP4) OUTPUT(NVFP4)
