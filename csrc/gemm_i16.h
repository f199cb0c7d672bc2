// Matrix products in block-scaled 16-bit integers: c = a . b for float matrices, each stored by rows or by columns.
//
// The depth is cut into blocks. Each row of a and column of b is scaled, block by block, to a Euclidean length of
// 32,000. By Cauchy and Schwarz no sum can then pass 2^30, and a block with one outlier keeps 15 bits for it.
// No value passes 16,383, so that two can be added.
// Within each 32 of the depth, word j holds values j and j + 16.
#pragma once

namespace {

constexpr Size ROW_WORDS = DEPTH_BLOCK / 2 + 16;  // odd in cache lines, to spread over the cache's sets
constexpr float LENGTH = 32000, LARGEST = 16383;

inline Size short_words(Size depth) { return round_up(depth, 32) / 2; }

inline Floats short_scales(Floats squares, Floats top) {
    return larger(divide(top, splat(LARGEST)), divide(larger(splat(SHORTEST), root(squares)), splat(LENGTH)));
}

// sums[6][PANEL] = a . panel[words][PANEL], where a's word (r, k) lies at r * ROW_STEP + k * DEPTH_STEP.
template <Size ROW_STEP, Size DEPTH_STEP> NOINLINE void short_tile(const int32_t* a, const int32_t* panel, Size words, const Wish* wishes, Ints* sums) {
    Ints run[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int r = 0; r < TILE_ROWS; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) run[r][v] = splat_int(0);
    const int32_t* const end = panel + words * PANEL;
    do {
        Ints b[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) b[v] = load_shorts(panel + v * LANES);
        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            const Ints word = splat_int(a[r * ROW_STEP]);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) add_short_products(run[r][v], b[v], word);
        }
        a += DEPTH_STEP;
        prefetch_line(*wishes++);
    } while ((panel += PANEL) != end);
    UNROLL for (int r = 0; r < TILE_ROWS; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r * TILE_VECTORS + v] = run[r][v];
}

// The same with half the multiplications, for a[3][ROW_WORDS] (Winograd 1968). With a and a', b and b' half the depth apart,
// (a + b')(a' + b) = a b + a' b' + a a' + b b'. The sums start at minus the last two terms, and may wrap around on the way.
NOINLINE void folded_tile(const int32_t* a, const int32_t* row_starts, const int32_t* panel, const int32_t* column_starts, Size words, const Wish* wishes, Ints* sums) {
    constexpr int ROWS = TILE_ROWS / 2;
    Ints run[ROWS][TILE_VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) run[r][v] = add32(splat_int(row_starts[r]), load_ints(column_starts + v * LANES));
    const int32_t *far_a = a + words / 2, *far_panel = panel + words / 2 * PANEL, *const end = far_panel;
    do {
        Ints b[TILE_VECTORS], far_b[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) b[v] = load_ints(panel + v * LANES), far_b[v] = load_ints(far_panel + v * LANES);
        UNROLL for (int r = 0; r < ROWS; r++) {
            const Ints word = splat_int(a[r * ROW_WORDS]), far_word = splat_int(far_a[r * ROW_WORDS]);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) add_short_products(run[r][v], add16(word, far_b[v]), add16(far_word, b[v]));
        }
        a++, far_a++, far_panel += PANEL;
        prefetch_line(*wishes++);
    } while ((panel += PANEL) != end);
    UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r * TILE_VECTORS + v] = run[r][v];
}

// The panel begins with its starts.
inline void fastest_short_tile(const int32_t* a, const int32_t* starts, const int32_t* panel, Size words, const Wish* wishes, Ints* sums) {
    if constexpr (!IS_MULTIPLIER_SLOW) short_tile<ROW_WORDS, 1>(a, panel + PANEL, words, wishes, sums);
    else
        for (Size r = 0; r < TILE_ROWS; r += TILE_ROWS / 2, wishes += words / 2)
            folded_tile(a + r * ROW_WORDS, starts + r, panel + PANEL, panel, words, wishes, sums + r * TILE_VECTORS);
}

// Minus the sum of a a', in each lane. The vectors of words lie `step` apart.
inline Ints fold_starts(const int32_t* x, Size vectors, Size step) {
    Ints sum = splat_int(0);
    for (Size i = 0; i < vectors / 2; i++) add_short_products(sum, load_ints(x + i * step), load_ints(x + (i + vectors / 2) * step));
    return mul32(sum, splat_int(-1));
}

// One block whose values are neighbours. Returns its scale.
inline float shorten_run(const float* x, Size depth, int32_t* words) {
    Floats low = splat(0), high = low;
    Ints top = splat_int(0);
    const auto each_word = [&](auto body) {
        Size k = 0;
        for (; k + 32 <= depth; k += 32)
            UNROLL for (Size j = 0; j < 16; j += LANES) body(k / 2 + j, load(x + k + j), load(x + k + j + 16));
        const auto tail = [&](Size at) { return at < depth ? load(x + at, depth - at) : splat(0); };
        for (Size j = 0; j < 16 && k < depth; j += LANES) body(k / 2 + j, tail(k + j), tail(k + j + 16));
    };
    each_word([&](Size, Floats a, Floats b) { low = fused(a, a, low), high = fused(b, b, high), top = max32(top, max32(magnitude(a), magnitude(b))); });
    float scales[LANES];
    store(scales, short_scales(splat(sum_of(add(low, high))), splat(max_magnitude(top))));
    const Floats factor = splat(1 / scales[0]);
    each_word([&](Size at, Floats a, Floats b) { store_ints(words + at, pair(to_ints(mul(a, factor)), to_ints(mul(b, factor)))); });
    return scales[0];
}

// `count` <= WIDTH blocks side by side, in x[depth], to words[][WIDTH]. WHOLE: they fill the width and the depth, so nothing needs a mask.
template <Size WIDTH, bool WHOLE> NOINLINE void shorten_columns(const Lines x, Size depth, Size count, int32_t* words, float* scales) {
    constexpr int VECTORS = WIDTH / LANES;
    const auto value = [&](Size k, int v) {
        if (!WHOLE && (k >= depth || v * LANES >= count)) return splat(0);
        return x.get(k, v * LANES, WHOLE ? LANES : count - v * LANES);
    };
    Floats factors[VECTORS];
    Ints tops[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) factors[v] = splat(0), tops[v] = splat_int(0);
    for (Size k = 0; k < depth; k++) {
        x.expect(least(k + 16, depth - 1), WHOLE ? WIDTH : count);
        UNROLL for (int v = 0; v < VECTORS; v++) factors[v] = fused(value(k, v), value(k, v), factors[v]), tops[v] = max32(tops[v], magnitude(value(k, v)));
    }
    UNROLL for (int v = 0; v < VECTORS; v++) {
        const Floats scale = short_scales(factors[v], from_bits(tops[v]));
        store(scales + v * LANES, scale);
        factors[v] = divide(splat(1), scale);
    }
    for (Size word = short_words(depth) - 1; word >= 0; word--) {  // the rows read last are the likeliest to be in the cache
        const Size k = word / 16 * 32 + word % 16;
        UNROLL for (int v = 0; v < VECTORS; v++)
            store_ints(words + word * WIDTH + v * LANES, pair(to_ints(mul(value(k, v), factors[v])), to_ints(mul(value(k + 16, v), factors[v]))));
    }
}

template <Size WIDTH> inline void shorten_columns(Lines x, Size depth, Size count, int32_t* words, float* scales) {
    (count == WIDTH && depth % 32 == 0 ? shorten_columns<WIDTH, true> : shorten_columns<WIDTH, false>)(x, depth, count, words, scales);
}

// A panel is its columns' scales and starts, then [words][PANEL].
struct ShortBand {
    static constexpr Size UNIT = 32;
    static Size panel_size(Size block) { return (2 + block / 2) * PANEL; }

    alignas(64) int32_t words[BAND * ROW_WORDS];
    float scales[BAND];
    int32_t starts[BAND];

    void read_by_rows(Lines a, Size rows, Size depth) {
        for (Size r = 0; r < rows; r++) {
            a.expect(least(r + 1, rows - 1), depth);
            scales[r] = shorten_run(a.from(r, 0).x, depth, words + r * ROW_WORDS);
        }
        memset(words + rows * ROW_WORDS, 0, (round_up(rows, TILE_ROWS) - rows) * ROW_WORDS * 4);
        find_starts(rows, depth);
    }

    // They are turned into rows. As columns, a tile's words would not fit in the first cache beside the panel.
    void read_by_columns(Lines a, Size rows, Size depth) {
        alignas(64) int32_t columns[DEPTH_BLOCK / 2][STRIP];
        for (Size top = 0; top < rows; top += STRIP) {
            shorten_columns<STRIP>(a.from(0, top), depth, least(STRIP, rows - top), columns[0], scales + top);
            for (Size word = 0; word < short_words(depth); word += LANES)
                for (Size r = 0; r < STRIP; r += LANES) transpose_words(&columns[word][r], STRIP, words + (top + r) * ROW_WORDS + word, ROW_WORDS);
        }
        find_starts(rows, depth);
    }

    void find_starts(Size rows, Size depth) {
        for (Size r = 0; r < round_up(rows, TILE_ROWS) && IS_MULTIPLIER_SLOW; r++) starts[r] = sum_of(fold_starts(words + r * ROW_WORDS, short_words(depth) / LANES, LANES));
    }

    template <bool> void multiply(Size row, const int32_t* panel, Size depth, const Wish* wishes, const Corner& corner) const {
        Ints sums[TILE];
        fastest_short_tile(words + row * ROW_WORDS, starts + row, panel + PANEL, short_words(depth), wishes, sums);
        corner.put_scaled(sums, scales + row, panel);
    }
};

// The panel of `width` columns, which are b's lines.
inline void shorten_along(Lines b, Size depth, Size width, int32_t* panel, float* scales) {
    for (Size start = 0; start < PANEL; start += 16) {  // a cache line of the panel at a time
        alignas(64) int32_t words[16][ROW_WORDS];
        for (Size j = start; j < start + 16; j++) {
            b.expect(least(j + 1, width - 1), depth);
            if (j < width) scales[j] = shorten_run(b.from(j, 0).x, depth, words[j - start]);
            else memset(words[j - start], 0, sizeof words[0]);
        }
        for (Size word = 0; word < short_words(depth); word += LANES)
            for (Size j = 0; j < 16; j += LANES) transpose_words(&words[j][word], ROW_WORDS, panel + word * PANEL + start + j, PANEL);
    }
}

}  // namespace

// In words.
EXPORT Size KERNEL(packed_size_i16)(Size depth, Size columns) { return packed_size<ShortBand>(depth, columns); }

// Packs b[depth][columns], or with `by_columns` b[columns][depth]. Its rows, as it is stored, lie `stride` apart.
EXPORT void KERNEL(pack_i16)(Size threads, const float* b, Size stride, Size by_columns, Size depth, Size columns, int32_t* packed) {
    pack_panels<ShortBand>(threads, depth, columns, packed, [=](Size k, Size deep, Size n, Size wide, int32_t* panel) {
        float scales[PANEL] = {};
        if (by_columns) shorten_along(Lines{b, stride}.from(n, k), deep, wide, panel + 2 * PANEL, scales);
        else shorten_columns<PANEL>(Lines{b, stride}.from(k, n), deep, wide, panel + 2 * PANEL, scales);
        memcpy(panel, scales, sizeof scales);
        for (Size j = 0; j < PANEL && IS_MULTIPLIER_SLOW; j += LANES) store_ints(panel + PANEL + j, fold_starts(panel + 2 * PANEL + j, short_words(deep), PANEL));
    });
}

// c[rows][columns] = onto + a . b, where `onto` may be null or c itself.
// With `lower`, only what lies on or below the diagonal is sure to be written.
EXPORT void KERNEL(gemm_i16)(Size threads, const float* a, Size stride, Size by_columns, const int32_t* packed, Size rows, Size depth,
                                   Size columns, Size lower, const float* onto, Size onto_stride, float* c, Size c_stride) {
    multiply_in_bands<ShortBand>(threads, {a, stride}, by_columns, packed, rows, depth, columns, lower, onto, onto_stride, c, c_stride);
}
