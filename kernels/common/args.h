// What the kernels are given. strata-core/build/args.rs makes Rust of this file, so keep to the forms that stand here:
// one declaration to a line, and no padding that is not named.
//
// Activations are rows of f32, one after another. A null pointer turns off what its comment says.
#pragma once
#include "../portable.h"

template <class T> using Ptr = T*;

// Vectors that one block multiplies by its weights at once.
constexpr int BATCH = 8;
// Conversations in a pass, and the rows of each in a window.
constexpr int WINDOW = 32;
// Positions in a page of the KV cache.
constexpr int PAGE_POSITIONS = 256;
// Rows that a conversation can take back.
constexpr int TENTATIVE = 8;
// Matrices in one `project` launch.
constexpr int PROJECT_PARTS = 6;
// The most threads in a block that multiplies.
constexpr int MATMUL_THREADS = 640;
// The same for the kernels of one quantised format: `project`, and those of a feed-forward network.
constexpr int PROJECT_THREADS = 256;
constexpr int EXPERT_THREADS = 128;
// A block of `project_wide`, which has a warp for each tile, and its most vectors.
constexpr int WIDE_THREADS = 128;
constexpr int WIDE_BATCH = 32;
// When vectors are staged for the matrix units: spare bytes after each one's codes and scales, and zeros before all.
constexpr int STAGE_GAP = 32;
constexpr int STAGE_ZEROS = 256;
// The widest stream, the highest rank and the most streams of a mixer on the matrix units.
constexpr int MIX_WIDTH = 2560;
constexpr int MIX_RANK = 320;
constexpr int MIX_STREAMS = 4;
// The shared memory of each warp of its first kernel.
constexpr int MIX_WARP_BYTES = 3072;
// What `mix_down_wide` writes for 128 columns of a row: 32 sums of squares, and the tiles of `down` and `inject`.
constexpr int MIX_SHARE_FLOATS = 368;
// Every format's blocks divide this many values.
constexpr int LARGEST_BLOCK = 256;
// The outputs and the vectors of one block of a chunk's matmul. It has a thread for each output.
constexpr int GEMM_ROWS = 128;
constexpr int GEMM_VECTORS = 64;
// The vectors of MMQ's widest block.
constexpr int MMQ_WIDE_VECTORS = 96;
// The columns that such a block unpacks at a time.
constexpr int GEMM_STEP = 128;
// Spare bytes after each line of a tile in shared memory, which stagger the banks.
constexpr int LINE_PADDING = 16;
// Vectors that a block of `activate` takes at a time.
constexpr int ACTIVATE_VECTORS = 8;
// The widest DeltaNet head, and its longest convolution.
constexpr int DELTA_WIDTH = 128;
constexpr int DELTA_TAPS = 8;
// The rows in a step of a chunk's DeltaNet, and what is prepared for a step of each key head and each value head.
constexpr int DELTA_STEP = 16;
constexpr int DELTA_KEY_STEP_BYTES = 12288;
constexpr int DELTA_VALUE_STEP_BYTES = 1152;
// The widest indexer head, and the widest attention head of the usual kernels.
constexpr int HEAD_WIDTH = 256;
// The widest head of the `_wide` kernels, its pairs of values, and the most values that make one of their scores.
constexpr int WIDE_HEAD = 512;
constexpr int ROPE_PAIRS = 256;
constexpr int SCORED_WIDTH = 576;
// Heads, and positions at a time, in a block of `attend`.
constexpr int ATTEND_HEADS = 16;
constexpr int ATTEND_POSITIONS = 64;
// The most rows that a sliding window's layer stores and attends for at a time, so that its ring need hold no more.
constexpr int SLIDING_ROWS = 256;
// The most blocks that share one row's positions.
constexpr int ATTEND_SPLITS = 64;
// The widest indexer head that `score_tiles` takes, and the rows and keys of one of its blocks.
constexpr int SCORE_WIDTH = 128;
constexpr int SCORE_ROWS = 128;
constexpr int SCORE_KEYS = 128;
// The most experts that a row can use.
constexpr int MAX_USED = 32;
// The shared memory of a warp's router, in words, beyond one and a half for each expert.
constexpr int ROUTER_WORDS = 34;
// Logits in a block of `rank_logits`, and how many of them it passes on.
constexpr int LOGIT_SLICE = 4096;
constexpr int BEST_LOGITS = 64;

// A packed matrix (`docs/formats.md`).
struct Weights {
    Ptr<u8> data;
    // Null for formats without one.
    Ptr<u32> codebook;
    int codebook_words;
    // The ggml type number.
    int format;
    int rows, columns;
    i64 tile_bytes;
    // The bytes from `data` to a float for each row that is added to its output, or 0. A chunk's matmuls ignore it.
    i64 bias_offset;
};

// The scale of 32 quantised activations, and the sum of their codes.
struct alignas(8) GroupScale {
    float scale, sum;
};

// Activations, and the 8-bit and FP16 forms that matmuls read. A kernel that writes them leaves out each form that is
// null.
struct Activations {
    Ptr<float> values;
    Ptr<i8> codes;
    Ptr<GroupScale> scales;
    // Only chunks have these. A vector's values are its halves times its half scale, a power of two.
    Ptr<u16> halves;
    Ptr<float> half_scales;
};

// A branch's output that has yet to join the residual.
struct Branch {
    // Null if there is none.
    Ptr<float> y;
    // A factor for each row and stream, or null for `constant`.
    Ptr<float> factors;
    float constant;
    int streams;
    // Multiplies the sum. Mixers take only 1.
    float sum_factor;
    int unused;
};

enum { NO_NORM, RMS_NORM, LAYER_NORM };

// Mixers, DeltaNets and n-gram layers take only an RMS norm with a weight and no bias.
struct NormWeights {
    // Null for 1 and for 0.
    Ptr<float> weight, bias;
    float epsilon;
    int kind, group, unused;
};

enum { SILU, GELU, CLAMPED_SWIGLU };

// How a feed-forward network makes its hidden values of `gate` and `up`.
struct HiddenActivation {
    int kind;
    float alpha, limit;
    int unused;
};

// How a router's logits choose a row's experts and weigh them.
struct RouterRule {
    // Added to the scores only to choose; or null.
    Ptr<float> choice_bias;
    // Multiplies each expert's weight; or null.
    Ptr<float> expert_scales;
    int sigmoid, renormalises;
    // Experts are chosen from the best `used_groups` of `groups`, unless there are 0.
    int groups, used_groups;
    // Whether a group is ranked by its best two scores, and not by its best.
    int ranks_by_two;
    float scale;
};

// One row of a pass.
struct PassRow {
    int slot, position, source;
    // Its place in `PassHeader::runs`.
    int run;
    // How far each axis of its rotary position is behind `position`; and the same for the start of its indexer's block.
    int lags[3], block_lags[3], unused[2];
};

// The rows of one conversation in a pass.
struct PassRun {
    int first_row, rows, slot, position;
    // Rows of the slot's last window that were committed and have yet to enter the DeltaNet matrices.
    int replay;
    // Rows of this window that its first micro-batch has logged. There are none where `replay` has any.
    int logged;
    // Whether these rows enter the matrices at once.
    int keep;
};

// What changes from one replay of a graph to the next. The pass's rows follow it.
struct PassHeader {
    // Plus a layer's turn, the value of its flags in the mailbox.
    u32 sequence;
    int run_count;
    // Set by a kernel that gives up waiting for the host. Later ones then post nothing to the mailbox.
    u32 abandoned;
    int unused;
    PassRun runs[WINDOW];
};

struct PassView {
    Ptr<PassHeader> header;
    Ptr<PassRow> rows;
};

// One layer's recurrent state in every slot.
struct SlotMemory {
    // Where each slot's state begins, and the layer's bytes from there.
    Ptr<Ptr<u8>> states;
    i64 offset;
};

// `out[row][i] = from[row][i % from_width]`
struct RepeatArgs {
    Ptr<float> out, from;
    int width, from_width;
    // The values of `out` between one row's end and the next's start.
    i64 gap;
};

struct GatherArgs {
    Ptr<float> out, from;
    PassView pass;
    i64 width;
};

struct ConcatenateArgs {
    Activations out;
    Ptr<float> shared, streams;
    int width, stream_count;
};

struct QuantiseArgs {
    Activations x;
    // For `half_rests`.
    Ptr<u16> rests;
    i64 width;
};

// Updates rows of `width` values: adds `bias` unless it is null, and squeezes them into `soft_cap` unless that is 0.
struct AdjustArgs {
    Ptr<float> rows, bias;
    int width;
    float soft_cap;
};

struct NormArgs {
    // Null to add the branch and nothing more.
    Activations out;
    Ptr<float> x;
    Branch branch;
    NormWeights norm;
    // No output can be larger.
    float bound;
    int unused;
};

struct ProjectPart {
    Ptr<float> out;
    Weights weights;
    // One past this part's last block.
    int end_block;
    // Only windows have these: a block's tiles, and the vectors that it takes at once.
    int tiles_per_block;
    int batch;
    // For `project`: a vector is cut into this many slices, which runs of `slice_blocks` blocks take in turns.
    int slices, slice_blocks;
    int unused;
};

struct ProjectArgs {
    ProjectPart parts[PROJECT_PARTS];
    Activations x;
    int vectors;
    float scale;
    // Unless 0, each run of this many spans is added up by itself, and then the runs.
    int slice_spans;
    int unused;
};

// For both halves of a mixer.
struct MixArgs {
    Activations x;
    // Null if `inject` has no rows.
    Ptr<float> factors;
    Ptr<float> residual;
    // For each row and stream: its share of `down`'s and `inject`'s tiles, and last its inverse RMS.
    Ptr<float> partials;
    // For `mix_down_wide`.
    Ptr<float> shares;
    Branch branch;
    NormWeights norm;
    Weights down, inject, up;
    int rows, streams;
    // The length of a stream's partials, a multiple of 4.
    int partial_floats;
    // Of 32 columns of a tile of `down` and of `inject`.
    int group_bytes[2];
    float inverse_streams, inverse_width;
    int batch;
};

struct DeltaArgs {
    Activations out;
    Ptr<float> qkv, gate, alpha, beta, convolution, decay, decay_bias;
    NormWeights norm;
    // For each head, `head_floats` values: its matrix, the log of its tentative rows, and its convolution's ring.
    SlotMemory memory;
    PassView pass;
    // For a chunk: the convolved values, which become the outputs, and what is prepared for its steps.
    Ptr<float> values;
    Ptr<u8> key_steps, value_steps;
    // Whether `delta_net` only brings the stored matrices up to date, for a chunk.
    int only_replays;
    // The neighbouring value heads that share a key head, or 0 if they take the key heads in turns.
    int neighbours;
    int head_floats, key_heads, value_heads, head_width, taps, silu_gate;
};

// Where a page of the KV cache lies, for all layers.
struct alignas(16) KvPage {
    Ptr<u8> entries, block_keys;
};

// One layer's KV cache and block keys. A position's entry has a key and a value for each KV head.
struct KvLayer {
    // Each slot's page table, and where the layer's part of a page begins.
    Ptr<KvPage> pages;
    u32 entries_offset, block_keys_offset;
    // For a sliding window, whose entries are part of the recurrent state.
    SlotMemory state;
    int pages_per_slot;
    // A key or a value is halves, or 8-bit codes less 128 and then a half scale for each 64, or 4-bit codes less 8 and
    // then one for each 32. Keys of 4 bits and their queries have been through a Hadamard transform.
    int bits, key_bytes, value_bytes;
    int kv_heads;
    // Unless 0, a row sees only this many positions, and their entries lie in a ring of `ring` positions.
    int window;
    u32 ring, unused;
};

struct alignas(8) LineTag {
    // The position that the line holds, counted from 1 over all slots.
    u32 position;
    // The last pass that wanted the line.
    u32 sequence;
};

// Copies in VRAM of one layer's entries, when those lie in RAM. A position has one line, which it shares with others.
struct KvLines {
    // Null if the entries lie in VRAM.
    Ptr<LineTag> tags;
    Ptr<u8> entries;
    // All slots share the lines, and each begins `slot_step` after the one before it.
    u32 count, slot_step;
};

struct Indexer {
    // Null without an indexer.
    Ptr<float> query;
    Ptr<float> key;
    NormWeights query_norm, key_norm;
    // The latest raw keys, in a ring of `block + TENTATIVE`.
    SlotMemory recent;
    // For each row, a score for each of `max_blocks` blocks; and the chosen ones, in rising order.
    Ptr<float> scores;
    Ptr<int> chosen;
    i64 max_blocks;
    int heads, head_width, block, chosen_blocks;
};

// For every kernel of an attention layer.
struct AttentionArgs {
    Activations out;
    Ptr<float> query, key, value;
    // For each head, a second query, whose product with the value joins the score; or null.
    Ptr<float> latent_query;
    NormWeights query_norm, key_norm, value_norm;
    // For each head, a score that joins the softmax's sum and has no value; or null.
    Ptr<float> sinks;
    // For each row, head and split: the weighted values, then the largest score and the sum of weights.
    Ptr<float> partials;
    KvLayer cache;
    KvLines lines;
    Indexer indexer;
    PassView pass;
    // The rows of the pass that the scratch arrays are for.
    int first_row, rows;
    int splits, heads, key_width, value_width;
    // Whether each head's query is followed by a gate for its values.
    int gated;
    float scale;
    // Unless 0, scores are squeezed into this range.
    float soft_cap;
    int unused;
};

constexpr int FLASH_THREADS = 128;
// Positions are expanded in multiples of this.
constexpr int FLASH_STEP = 64;

struct FlashArgs {
    AttentionArgs attention;
    // Halves for each KV head: `lines` queries and `capacity` keys of `key_width`, and as many values of `width`.
    Ptr<u16> queries, keys, values;
    // For each row, `mark_words` with a bit for each position that the indexer lets it see. Null if it sees all.
    Ptr<u32> marks;
    int width, key_width, lines, capacity, mark_words;
    // Of the first row.
    int slot, position;
    // The segment's positions, and whether it follows another.
    int first, end, resumes;
    // The first of a head's values that this launch sums.
    int first_column;
    int unused;
};

struct RopeTable {
    int pairs;
    // Whether a pair is (2i, 2i + 1), and not (i, i + pairs).
    int neighbours;
    float magnitude;
    // The pairs that turn with each axis. The axes take turns, and the first has all that are left.
    int sections[3];
    // Each pair's turns per position, in units of 2^-64.
    u64 turns[ROPE_PAIRS];
};

struct StoreKvArgs {
    AttentionArgs attention;
    RopeTable rope;
};

// For every kernel of the n-gram layer.
struct NgramArgs {
    Ptr<float> residual;
    // Becomes the convolution's input.
    Ptr<float> key;
    Ptr<float> value;
    NormWeights key_norm, query_norm, convolution_norm;
    Ptr<float> convolution;
    // The latest inputs of the convolution, in a ring.
    SlotMemory recent;
    PassView pass;
    int width, ring, taps, dilation;
};

// One expert and the rows of a window that use it. Its outputs stand together, in any order.
struct alignas(16) ExpertGroup {
    u32 expert;
    // How many. The list of groups is filled up with empty ones.
    u32 rows;
    u32 first_output;
    // Whether it crosses PCIe first. In the mailbox this is the sequence number, which says that the entry has come.
    u32 is_fetched;
};

// One of the experts that a row uses.
struct alignas(16) Choice {
    int expert;
    // Negative if the expert was dropped.
    int output;
    int group;
    float weight;
};

// An expert that must cross PCIe.
struct alignas(16) Transfer {
    Ptr<u8> to, from;
};

// The host's answer for one group. The GPU reads it in one piece, so it needs no flag. One more follows the last
// group's, whose `slot` is the nanoseconds that the fetches should leave PCIe to those of the other micro-batch.
struct alignas(16) Placement {
    // The expert in RAM, if the GPU is to read it from there.
    Ptr<u8> from;
    // Its place in VRAM, in units of SLOT_UNIT bytes and counted from 1. It is 0 if there is none.
    u32 slot;
    u32 sequence;
};

constexpr int SLOT_UNIT = 64;
constexpr int MOST_DELAY_NS = 2000000;

// A flag that one side raises to a sequence number and the other waits on.
struct alignas(16) Flag {
    u32 sequence;
    // Set by either side when it gives up, which ends every wait.
    u32 abandoned;
    u32 unused[2];
};

// A layer's fetches, and in the GPU's nanoseconds when they began and ended and when its own experts were computed.
struct alignas(16) Fetches {
    u32 count, began, ended, computed;
};

// Host memory through which a running window hands missed experts to the CPU. All null if there are none.
struct Mailbox {
    // From the GPU: the groups, followed by an empty one; each output's row; and each row's input. Each input has a
    // flag, and the flag after those is for `sources`.
    Ptr<ExpertGroup> groups;
    Ptr<u32> sources;
    Ptr<Flag> input_sent;
    Ptr<float> inputs;
    // From the host: where each group's weights are. Their slots count from `slots`.
    Ptr<Placement> placements;
    Ptr<u8> slots;
    // From the host: the CPU's outputs.
    Ptr<Flag> computed;
    Ptr<float> outputs;
    // From the GPU, for the last layer.
    Ptr<Fetches> report;
    u64 timeout_ns;
};

// A window's routing, in VRAM.
struct Routing {
    Ptr<Choice> choices;
    Ptr<ExpertGroup> groups;
    // Each output's row.
    Ptr<u32> sources;
    // Each group's weights, or null if the CPU computes it.
    Ptr<Ptr<u8>> places;
    Ptr<Transfer> transfers;
    Ptr<Fetches> fetches;
};

// For routing rows and combining their experts' outputs.
struct MoeArgs {
    Ptr<float> y, x, logits, outputs;
    // The shared expert's output and the logit of its gate; each is null if there is none.
    Ptr<float> shared_output, shared_logit;
    RouterRule rule;
    // The layer's first expert, if all of them are in VRAM.
    Ptr<u8> resident;
    // A byte for each expert that says whether it is in VRAM; null unless routing is lossy.
    Ptr<u8> cached;
    Routing routing;
    Mailbox mailbox;
    PassView pass;
    i64 expert_bytes;
    // Counts the pass's expert layers from 1.
    u32 turn;
    int rows, width, experts, used, max_groups;
    float resident_margin;
    int tail_rank;
    // Of the matrices that made `logits` and `shared_logit`, and the floats from one row's to the next's.
    int slices[2], strides[2];
};

// The most slices of a router's matrix.
constexpr int ROUTER_SLICES = 5;

struct RouteArgs {
    MoeArgs moe;
    // Added to the logits; or null.
    Ptr<float> bias;
    // The shared expert's second half, which further blocks compute.
    Ptr<float> gate, up;
    HiddenActivation activation;
    ProjectPart down;
    int shared_blocks;
    // Set for a second launch of one block, which takes the placements that the first did not wait for.
    int is_answered;
    // The warps that have shared memory for a row. With 0, `choose_experts` has made the choices.
    int routers;
    // Whether the kernel waits for the host's placements.
    int waits;
};

// A feed-forward network. For routed experts, `data` is an offset from the expert's place.
struct FfnPart {
    Activations hidden;
    Weights gate, up;
    ProjectPart down;
    HiddenActivation activation;
};

// Which jobs a launch of `ffn_hidden` takes.
enum { ALL_JOBS, WHILE_FETCHING, ONCE_FETCHED };

// Job 0 is a network that all rows use, and the others are the routed groups.
struct FfnArgs {
    FfnPart parts[2];
    Activations x;
    Routing routing;
    int rows, first_job;
    // The vectors that `ffn_hidden` takes at once.
    int batch;
    int pass;
    i64 expert_bytes;
};

// Up to `GEMM_VECTORS` outputs of one expert.
struct alignas(16) ExpertTile {
    int expert, first_output, vectors, unused;
};

// A chunk's routing. An expert's outputs stand together, and so do its tiles. Here an expert's number is its place in
// the order in which they are computed.
struct ChunkRouting {
    // Null for a matmul with dense weights.
    Ptr<ExpertTile> tiles;
    // For each expert and one more.
    Ptr<int> first_outputs;
    Ptr<int> first_tiles;
    // Each expert's weights, or null if the GPU does not compute it.
    Ptr<Ptr<u8>> places;
    // Each output's row.
    Ptr<int> sources;
};

struct PlacedExpert {
    Ptr<u8> place;
    i64 expert;
};

struct ChunkRouteArgs {
    MoeArgs moe;
    ChunkRouting routing;
    // Each expert's rows, zero at first, which `group_rows` turns into its first output.
    Ptr<int> counts;
    // From the host. Null if all experts are resident, and so keep their own order.
    Ptr<PlacedExpert> order;
};

struct SendRowsArgs {
    Ptr<float> out;
    Ptr<float> from;
    Ptr<int> sources;
    i64 width;
};

// For routed experts, each part's `data` is an offset from the expert's place.
struct GemmArgs {
    ProjectPart parts[PROJECT_PARTS];
    Activations x;
    // For `gemm_expanded`: what the halves of `x` lack, or null.
    Ptr<u16> rests;
    ChunkRouting routing;
    int vectors, first_expert, end_expert;
    // Whether an output's input is its source row, not the vector of its own number.
    int gathers;
};

// A block of `gemm_expanded`: its outputs, the columns of a step, the steps in shared memory, and a warp's outputs.
struct ExpandedTile {
    int rows, vectors, columns, stages, warp_rows, warp_vectors;
};

// Runs everywhere.
constexpr ExpandedTile EXPANDED = {128, 128, 32, 3, 64, 64};
// Two fit in a gaming card's shared memory.
constexpr ExpandedTile EXPANDED_LEAN = {128, 128, 32, 2, 64, 64};
// For few rows or few tokens, which larger tiles would leave to a few multiprocessors.
constexpr ExpandedTile EXPANDED_SMALL = {64, 64, 64, 3, 32, 32};
// For few rows.
constexpr ExpandedTile EXPANDED_SHORT = {64, 128, 64, 3, 32, 64};
// The largest for a gaming card's shared memory.
constexpr ExpandedTile EXPANDED_TALL = {256, 128, 32, 3, 64, 64};
// This and the next need a data centre card's.
constexpr ExpandedTile EXPANDED_DEEP = {128, 128, 64, 3, 64, 64};
constexpr ExpandedTile EXPANDED_LARGE = {256, 128, 64, 3, 64, 64};
// These three are for `gemm_warpgroup`.
constexpr ExpandedTile WARPGROUP = {128, 128, 64, 3, 128, 16};
constexpr ExpandedTile WARPGROUP_DEEP = {128, 128, 64, 6, 128, 16};
constexpr ExpandedTile WARPGROUP_NARROW = {128, 64, 64, 4, 128, 16};
// The steps of vectors that `gemm_warpgroup_q2_0` holds in shared memory.
constexpr int Q2_0_STAGES = 3;

// `out = activation(scale * gate, up)`
struct ActivateArgs {
    Activations out;
    Ptr<float> gate;
    // Null for 1.
    Ptr<float> up;
    // Where the first vector's number and the end are, or null for the first `vectors`.
    Ptr<int> bounds[2];
    HiddenActivation activation;
    int vectors, width;
    float scale;
    // The floats from one vector of `up` to the next.
    int up_stride;
};

// The last step of a chunk's mixer. A block has 32 columns of four streams.
constexpr ExpandedTile BLEND = {128, 128, 32, 2, 64, 32};
struct BlendArgs {
    // The matmul that makes the gates' logits. It has one part, with no `out`.
    GemmArgs up;
    Activations x;
    // The logits of `inject`, which become the factors; null if there are none.
    Ptr<float> factors;
    Activations normed;
    int width, streams;
    float inverse_streams;
    // More than four streams take several launches. The sum of the earlier ones waits in the values of `x`.
    int first_stream;
};

struct RankedLogit {
    u32 token;
    float logit;
};

struct LogitSummary {
    RankedLogit best[BEST_LOGITS];
    int count;
    float log_sum_exp;
};

struct SummaryArgs {
    // One for each row, in host memory.
    Ptr<LogitSummary> summaries;
    // One for each row and slice.
    Ptr<LogitSummary> partials;
    Ptr<float> logits;
    int vocabulary, slices;
};

constexpr int SHORTLIST_CLASSES = 512;
constexpr int SHORTLIST_BLOCKS = 64;

// The best token of each class, and the log-sum-exp of each block's classes.
struct Shortlist {
    RankedLogit best[SHORTLIST_CLASSES];
    float log_sum_exps[SHORTLIST_BLOCKS];
};

// For a draft's head, of which `coarse` is a copy in Q2_0.
struct ShortlistArgs {
    // One for each row, in host memory.
    Ptr<Shortlist> shortlists;
    // The coarse copy's.
    Ptr<float> logits;
    Weights head, coarse;
    Activations x;
    float scale, soft_cap;
};

struct ExpandPart {
    Ptr<u16> out;
    Weights weights;
    // One past this part's last block.
    i64 end_block;
};

// The matrices have the same columns.
struct ExpandArgs {
    ExpandPart parts[PROJECT_PARTS];
};

// After rocBLAS has multiplied the halves of `x` by expanded weights. Each vector's outputs start as halves.
struct WidenArgs {
    Ptr<float> out;
    Weights weights;
    Activations x;
};

// An image's patches.
struct PatchGrid {
    int rows, columns;
};

struct PositionArgs {
    Ptr<float> out;
    // Halves: `side` by `side` entries of `width`.
    Ptr<u16> table;
    PatchGrid grid;
    int side, width;
};

struct PatchArgs {
    Activations out;
    Ptr<u8> pixels;
    PatchGrid grid;
    float mean[3], deviation[3];
    // The pixels along a patch's side, and the values in a row of `out`.
    int side, padded;
};

// For the steps before and after a vision encoder's flash attention.
struct HeadArgs {
    Activations out;
    Ptr<float> x, bias;
    // For each row or column of patches, a cosine and a sine for a quarter of a head's values.
    Ptr<float> rotations;
    // For each head, `capacity` of `padded` halves each.
    Ptr<u16> queries, keys, values;
    PatchGrid grid;
    int heads, head_width, padded, capacity;
};

// `out = gelu(x + bias)`, with zeros from `width` to `padded`.
struct GeluArgs {
    Activations out;
    Ptr<float> x, bias;
    int width, padded, is_erf, unused;
};
