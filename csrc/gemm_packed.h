// Both products of a packed frozen matrix, x W^T and dy W, with a LoRA adapter's last thin product added on the way out.
//
// The sums are exact integers over the whole depth (packed_rounding.h says why), and are scaled once. The matrix is
// stored by rows, for every CPU alike, and each call first reorders it into panels: a fiftieth of the work at 500 tokens.
#pragma once

namespace {

constexpr Size PACKED_BAND = 16;  // tiles of tokens that go through a block of a panel while that is in the first cache
constexpr Size BLOCK_RUNS = 16384 / (PACKED_RUN * PANEL);
constexpr Size RUN_BYTES = PACKED_RUN * PANEL;

// A panel is [depth / 4][PANEL] words of weights, its columns' scales, and the adapter's [rank][PANEL] floats.
inline Size packed_panel_bytes(Size depth, Size rank) { return PANEL * (depth + 4 + 4 * rank); }

// The columns of the panel are the `count` rows from `first` on.
inline void panel_of_rows(PackedRows w, Size first, Size count, int8_t* panel) {
    const Size words = w.width / 4, stride = (w.row(1) - w.row(0)) / 4;
    if (count < PANEL) memset(panel, 0, w.width * PANEL);
    for (Size r = 0; r + LANES <= count; r += LANES)
        for (Size word = 0; word < words; word += LANES) {
            // The next panel's rows, in their order: so many streams at once are more than the hardware follows.
            UNROLL for (Size i = 0; i < 4 * LANES * LANES; i += 64) prefetch_line(w.row(first + r + PANEL) + 4 * word * LANES + i);
            transpose_words(w.row(first + r) + 4 * word, stride, panel + 4 * (word * PANEL + r), PANEL);
        }
    for (Size r = count / LANES * LANES; r < count; r++)
        for (Size word = 0; word < words; word++) memcpy(panel + 4 * (word * PANEL + r), w.row(first + r) + 4 * word, 4);
    for (Size i = 0; i < w.width * PANEL && WEIGHT_OFFSETS; i += 4 * LANES) store_ints(panel + i, xor_bits(load_ints(panel + i), splat_int(WEIGHT_OFFSETS)));
    float scales[PANEL] = {};
    for (Size r = 0; r < count; r++) scales[r] = w.trailer(first + r).scale;
    memcpy(panel + w.width * PANEL, scales, sizeof scales);
}

// One run of rows, from `first` on, becomes that run of every panel.
inline void panels_of_columns(PackedRows w, Size first, Size rows, int8_t* panels, Size panel_bytes) {
    constexpr int32_t SIGNS = int32_t(0x80808080u);  // while the bytes are added, none may be negative
    const auto interleave_rows = [&](auto has_row) {
        for (Size column = 0; column < w.width; column += PANEL) {
            int8_t* to = panels + column / PANEL * panel_bytes + first * PANEL;
            for (Size r = first; r < first + PACKED_RUN; r += 4)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++, to += 4 * LANES) {
                    const auto bytes = [&](Size i) { return has_row(r + i) ? widen_bytes(w.row(r + i) + column + v * LANES) : splat_int(0); };
                    const Ints words = add32(add32(bytes(0), shift_left<8>(bytes(1))), add32(shift_left<16>(bytes(2)), shift_left<24>(bytes(3))));
                    store_ints(to, xor_bits(add32(words, splat_int(SIGNS)), splat_int(SIGNS ^ WEIGHT_OFFSETS)));
                }
        }
    };
    if (first + PACKED_RUN <= rows) interleave_rows([](Size) { return true; });
    else interleave_rows([=](Size r) { return r < rows; });
}

// sums[6][TILE_VECTORS] (+)= tokens . panel, over `count` runs. For each run it asks for one line from `ahead` on.
NOINLINE void packed_tile(const TokenRun* tokens, const int8_t* panel, Size count, bool is_first, const int8_t* ahead, Ints* sums) {
    Ints run[TILE_ROWS][TILE_VECTORS];
    const auto each_sum = [&](auto body) {
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) body(run[r][v], sums[r * TILE_VECTORS + v], r);
    };
    if (HAS_DOT_PRODUCT) each_sum([&](Ints& own, Ints& sum, int r) { own = is_first ? splat_int(tokens->starts[r]) : sum; });
    else if (is_first) each_sum([&](Ints&, Ints& sum, int) { sum = splat_int(0); });
    for (const TokenRun* const end = tokens + count; tokens != end; tokens++, ahead += RUN_BYTES / PACKED_BAND) {
        UNROLL for (Size i = 0; i < RUN_BYTES / PACKED_BAND; i += 64) prefetch_line(ahead + i);
        if (!HAS_DOT_PRODUCT) each_sum([&](Ints& own, Ints&, int r) { own = splat_int(tokens->starts[r]); });
        UNROLL for (Size k = 0; k < PACKED_RUN; k += 4, panel += 4 * PANEL) {
            Ints weights[TILE_VECTORS];
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) weights[v] = load_ints(panel + 4 * v * LANES);
            UNROLL for (int r = 0; r < TILE_ROWS; r++) {
                const Ints word = splat_word(tokens->bytes[r] + k);
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) add_byte_products(run[r][v], weights[v], word);
            }
        }
        if (!HAS_DOT_PRODUCT) each_sum([&](Ints& own, Ints& sum, int) { add_run_to_memory(sum, own); });
    }
    if (HAS_DOT_PRODUCT) each_sum([&](Ints& own, Ints& sum, int) { sum = own; });
}

#ifdef MATRIX_UNIT
#include MATRIX_UNIT
#endif

// The tokens' side of the adapter's product: h[tokens][rank].
struct Thin {
    const float* h;
    Size stride, rank;
};

// corner = sums * token_scales * the panel's scales + thin . the panel's floats.
NOINLINE void finish_tile(const Ints* sums, const float* token_scales, const float* floats, Thin thin, const Corner& corner) {
    Floats totals[TILE_ROWS][TILE_VECTORS];
    const float* h[TILE_ROWS];
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
        const Size row = least(r, corner.rows - 1);
        h[r] = thin.h + row * thin.stride;
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            totals[r][v] = mul(mul(to_floats(sums[r * TILE_VECTORS + v]), splat(token_scales[row])), load(floats + v * LANES));
    }
    for (Size j = 0; j < thin.rank; j++) {
        Floats right[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) right[v] = load(floats + (1 + j) * PANEL + v * LANES);
        UNROLL for (int r = 0; r < TILE_ROWS; r++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) totals[r][v] = fused(splat(h[r][j]), right[v], totals[r][v]);
    }
    Floats results[TILE];  // apart from the totals, which stay in registers
    UNROLL for (int r = 0; r < TILE_ROWS; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) results[r * TILE_VECTORS + v] = totals[r][v];
    corner.put([&](Size r, int v) { return results[r * TILE_VECTORS + v]; });
}

struct PackedProduct {
    const TokenRun* runs;
    const float* token_scales;
    Size tokens, depth, columns;
    Thin thin;
    const int8_t* panels;
    const float* onto;
    float* c;
    Size stride;

    void band(Size first_tile, Size tiles, Size panel_index, const int8_t* panel) const {
        const Size count = depth / PACKED_RUN, panel_bytes = packed_panel_bytes(depth, thin.rank);
        const auto corner = [&](Size tile) {
            const Size row = (first_tile + tile) * TILE_ROWS, at = row * stride + panel_index * PANEL;
            return Corner{least(TILE_ROWS, tokens - row), least(PANEL, columns - panel_index * PANEL), onto ? onto + at : nullptr, c + at, stride};
        };
        Ints sums[PACKED_BAND][TILE];
        const auto finish = [&](Size tile) {
            const Size row = (first_tile + tile) * TILE_ROWS;
            finish_tile(sums[tile], token_scales + row, reinterpret_cast<const float*>(panel + depth * PANEL),
                        {thin.h + row * thin.stride, thin.stride, thin.rank}, corner(tile));
        };
#ifdef MATRIX_UNIT
        band_sums(runs + first_tile * count, tiles, count, panel, sums);
        for (Size tile = 0; tile < tiles; tile++) finish(tile);
#else
        const Size block = ceil_div(count, ceil_div(count, BLOCK_RUNS));
        for (Size run = 0; run < count; run += block) {
            const Size length = least(block, count - run);
            const bool is_last = run + length == count;
            const int8_t* const next = is_last ? panel + panel_bytes : panel + (run + length) * RUN_BYTES;
            for (Size tile = 0; tile < tiles; tile++) {
                if (is_last) corner(tile).prefetch_rows();
                packed_tile(runs + (first_tile + tile) * count + run, panel + run * RUN_BYTES, length, run == 0,
                            next + tile * block * (RUN_BYTES / PACKED_BAND), sums[tile]);
                if (is_last) finish(tile);
            }
        }
#endif
    }

    // A job is a band of tokens and some panels.
    void multiply(Size threads) const {
        const Size tiles = ceil_div(tokens, TILE_ROWS), bands = ceil_div(tiles, PACKED_BAND), count = ceil_div(columns, PANEL);
        const Size parts = least(count, ceil_div(24 * threads, bands));
        parallel_for(threads, bands * parts, 1, [=](Size job) {
            FlushToZero flush;
            const Size first = job / parts * tiles / bands, last = (job / parts + 1) * tiles / bands, part = job % parts;
            for (Size panel = part * count / parts; panel < (part + 1) * count / parts; panel++)
                band(first, last - first, panel, panels + panel * packed_panel_bytes(depth, thin.rank));
        });
    }
};

// The sum of a stored row and one token of a tile, with the weights' offset still in it.
inline int32_t row_sum(const int8_t* row, const TokenRun* runs, Size count, Size token) {
    Ints total = splat_int(0);
    for (Size run = 0; run < count; run++, row += PACKED_RUN) {
        prefetch_line(row + 2048);
        UNROLL for (Size i = 0; i < PACKED_RUN; i += 4 * LANES) {
            Ints products = splat_int(0);
            add_byte_products(products, xor_bits(load_ints(row + i), splat_int(WEIGHT_OFFSETS)), load_ints(runs[run].bytes[token] + i));
            total = add32(total, run_total(products));
        }
    }
    return sum_of(total);
}

// Where `packed_backward` keeps what, in bytes from the start of its work. The panels come first.
struct BackwardWork {
    Size runs, scales, row_factors, scratch, end;

    BackwardWork(Size threads, Size tokens, Size rows, Size width, Size rank) {
        const Size depth = padded_width(rows);
        const auto lines = [](Size bytes) { return 64 * ceil_div(bytes, 64); };
        runs = lines(ceil_div(width, PANEL) * packed_panel_bytes(depth, rank));
        scales = runs + lines(ceil_div(tokens, TILE_ROWS) * (depth / PACKED_RUN) * Size(sizeof(TokenRun)));
        row_factors = scales + lines(4 * tokens);
        scratch = row_factors + 4 * 2 * depth;
        end = scratch + 4 * threads * RowScratch::floats(rows);
    }
};

}  // namespace

// `packed_forward` for at most one tile of tokens, to the same bits. It reads the rows as they are stored, and needs no panels.
EXPORT void KERNEL(packed_matvec)(Size threads, const TokenRun* x, const float* scales, Size tokens, const int8_t* packed, Size rows, Size width,
                                  const float* h, Size h_stride, const float* up, Size rank, const float* onto, float* y, Size stride) {
    const PackedRows w{packed, width};
    const Size count = width / PACKED_RUN;
    int32_t offsets[TILE_ROWS] = {};
    for (Size t = 0; t < tokens && WEIGHT_OFFSETS; t++)
        for (Size run = 0; run < count; run++)
            for (const int8_t byte : x[run].bytes[t]) offsets[t] += 128 * byte;
    constexpr Size ROWS = 16;  // in one job
    parallel_for(threads_for(rows * width, threads), rows, ROWS, [=](Size first) {
        FlushToZero flush;
        for (Size r = first; r < least(rows, first + ROWS); r++)
            for (Size t = 0; t < tokens; t++) {
                float total = float(row_sum(w.row(r), x, count, t) - offsets[t]) * scales[t] * w.trailer(r).scale;
                for (Size j = 0; j < rank; j++) total = fmaf(h[t * h_stride + j], up[r * rank + j], total);
                y[t * stride + r] = onto ? total + onto[t * stride + r] : total;
            }
    });
}

EXPORT Size KERNEL(packed_panels_size)(Size depth, Size columns, Size rank) { return ceil_div(columns, PANEL) * packed_panel_bytes(depth, rank); }

EXPORT Size KERNEL(packed_backward_size)(Size threads, Size tokens, Size rows, Size width, Size rank) { return BackwardWork(threads, tokens, rows, width, rank).end; }

// y[tokens][rows] = onto + x W^T + h up^T, where up is [rows][rank]. `onto` may be null or y.
EXPORT void KERNEL(packed_forward)(Size threads, const TokenRun* x, const float* scales, Size tokens, const int8_t* packed, Size rows, Size width,
                                   const float* h, Size h_stride, const float* up, Size rank, const float* onto, float* y, Size stride, int8_t* panels) {
    const Size panel_bytes = packed_panel_bytes(width, rank);
    const PackedProduct product{x, scales, tokens, width, rows, {h, h_stride, rank}, panels, onto, y, stride};
    // With one band, each panel is used once: at once, and from the same place, while it is in the first cache.
    const bool is_one_band = tokens <= PACKED_BAND * TILE_ROWS;
    parallel_for(least(threads, ceil_div(rows, PANEL)), rows, PANEL, [=](Size first) {
        FlushToZero flush;
        int8_t* const panel = panels + (is_one_band ? thread_index() : first / PANEL) * panel_bytes;
        panel_of_rows({packed, width}, first, least(PANEL, rows - first), panel);
        float* const floats = reinterpret_cast<float*>(panel + width * PANEL) + PANEL;
        for (Size r = 0; r < PANEL; r++)
            for (Size j = 0; j < rank; j++) floats[j * PANEL + r] = first + r < rows ? up[(first + r) * rank + j] : 0;
        if (is_one_band) product.band(0, ceil_div(tokens, TILE_ROWS), first / PANEL, panel);
    });
    if (!is_one_band) product.multiply(threads);
}

// dx[tokens][width] = onto + dy W + dh down, where down is [rank][width]. Both are still rotated.
EXPORT void KERNEL(packed_backward)(Size threads, const float* dy, Size stride, Size tokens, const int8_t* packed, Size rows, Size width,
                                    const float* dh, Size dh_stride, const float* down, Size rank, const float* onto, float* dx, int8_t* work) {
    const BackwardWork at(threads, tokens, rows, width, rank);
    const auto floats_at = [=](Size offset) { return reinterpret_cast<float*>(work + offset); };
    TokenRun* const runs = reinterpret_cast<TokenRun*>(work + at.runs);
    float* const scales = floats_at(at.scales);
    int8_t* const panels = work;
    round_gradients(threads, dy, stride, tokens, packed, rows, width, runs, scales, floats_at(at.row_factors), floats_at(at.scratch));
    const Size depth = padded_width(rows), panel_bytes = packed_panel_bytes(depth, rank);
    parallel_for(threads, rows, PACKED_RUN, [=](Size first) { panels_of_columns({packed, width}, first, rows, panels, panel_bytes); });
    for (Size column = 0; column < width; column += PANEL) {
        float* const floats = reinterpret_cast<float*>(panels + column / PANEL * panel_bytes + depth * PANEL);
        for (Size i = 0; i < PANEL; i++) floats[i] = 1;  // the rows' scales are in dy
        for (Size j = 0; j < rank; j++) memcpy(floats + (1 + j) * PANEL, down + j * width + column, PANEL * sizeof(float));
    }
    PackedProduct{runs, scales, tokens, depth, width, {dh, dh_stride, rank}, panels, onto, dx, width}.multiply(threads);
}
