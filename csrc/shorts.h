// Matrix products in block-scaled 16-bit integers: c = a . b for float matrices, each stored by rows or by columns.
//
// The depth is cut into blocks. Each row of a and column of b is scaled, block by block, to a Euclidean length of
// 32,000. By Cauchy and Schwarz no sum can then pass 2^30, and a block with one outlier keeps all 16 bits for it.
// Within each 32 of the depth, word j holds values j and j + 16.
#pragma once

namespace {

constexpr Size DEPTH_BLOCK = 512;
constexpr Size STRIP = 48;                     // rows of a quantized together: whole tiles and whole vectors
constexpr Size ROW_WORDS = DEPTH_BLOCK / 2 + 16;  // odd in cache lines, to spread over the cache's sets
constexpr float LENGTH = 32000, SHORTEST = 1e-16f;  // below that, squares underflow

inline Size block_depth(Size depth) { return round_up(ceil_div(depth, ceil_div(depth, DEPTH_BLOCK)), 32); }

// sums[6][PANEL] = a . panel[words][PANEL], where a's word (r, k) lies at r * ROW_STEP + k * DEPTH_STEP.
template <Size ROW_STEP, Size DEPTH_STEP> NOINLINE void short_tile(const int32_t* a, const int32_t* panel, Size words, Ints* sums) {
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
    } while ((panel += PANEL) != end);
    UNROLL for (int r = 0; r < TILE_ROWS; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r * TILE_VECTORS + v] = run[r][v];
}

inline void prefetch_tile(const float* c, Size stride, Size rows, Size columns) {
    if (columns == PANEL)
        for (Size r = 0; r < rows; r++) prefetch(c + r * stride, PANEL);
}

// c = onto + sums * row_scales * column_scales. The last and `onto` may be null.
inline void finish_tile(const Ints* sums, const float* row_scales, const void* column_scales, Size rows, Size columns, const float* onto,
                        float* c, Size stride) {
    const auto finish = [&](Size width) {
        Floats scales[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            scales[v] = column_scales ? from_bits(load_ints(static_cast<const char*>(column_scales) + 4 * v * LANES)) : splat(1);
        for (Size r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                if (const Size left = width - v * LANES, at = r * stride + v * LANES; left > 0) {
                    const Floats part = mul(mul(to_floats(sums[r * TILE_VECTORS + v]), splat(row_scales[r])), scales[v]);
                    store(c + at, onto ? add(part, load(onto + at, left)) : part, left);
                }
    };
    columns == PANEL ? finish(PANEL) : finish(columns);
}

// One block whose values are neighbours. Returns its scale.
inline float shorten_run(const float* x, Size depth, int32_t* words) {
    Floats low = splat(0), high = low;
    const auto each_word = [&](auto body) {
        Size k = 0;
        for (; k + 32 <= depth; k += 32)
            UNROLL for (Size j = 0; j < 16; j += LANES) body(k / 2 + j, load(x + k + j), load(x + k + j + 16));
        const auto tail = [&](Size at) { return at < depth ? load(x + at, depth - at) : splat(0); };
        for (Size j = 0; j < 16 && k < depth; j += LANES) body(k / 2 + j, tail(k + j), tail(k + j + 16));
    };
    each_word([&](Size, Floats a, Floats b) { low = fused(a, a, low), high = fused(b, b, high); });
    const float length = sqrtf(sum_of(add(low, high))), scale = (length < SHORTEST ? SHORTEST : length) / LENGTH;
    const Floats factor = splat(1 / scale);
    each_word([&](Size at, Floats a, Floats b) { store_ints(words + at, pair(to_ints(mul(a, factor)), to_ints(mul(b, factor)))); });
    return scale;
}

// `count` <= WIDTH blocks side by side, in x[depth][stride]. put(k, words) is given word k of them all.
// WHOLE: they fill the width and the depth, so nothing needs a mask.
template <Size WIDTH, bool WHOLE, class Put> inline void shorten_columns(const float* x, Size stride, Size depth, Size count, float* scales, Put put) {
    constexpr int VECTORS = WIDTH / LANES;
    const auto value = [&](Size k, int v) {
        if (!WHOLE && (k >= depth || v * LANES >= count)) return splat(0);
        return load(x + k * stride + v * LANES, WHOLE ? LANES : count - v * LANES);
    };
    Floats factors[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) factors[v] = splat(0);
    for (Size k = 0; k < depth; k++) {
        prefetch(x + least(k + 16, depth - 1) * stride, count);
        UNROLL for (int v = 0; v < VECTORS; v++) factors[v] = fused(value(k, v), value(k, v), factors[v]);
    }
    UNROLL for (int v = 0; v < VECTORS; v++) {
        const Floats scale = divide(larger(splat(SHORTEST), root(factors[v])), splat(LENGTH));
        store(scales + v * LANES, scale);
        factors[v] = divide(splat(1), scale);
    }
    for (Size word = 0; word < round_up(depth, 32) / 2; word++) {
        const Size k = word / 16 * 32 + word % 16;
        alignas(64) int32_t words[WIDTH];
        UNROLL for (int v = 0; v < VECTORS; v++)
            store_ints(words + v * LANES, pair(to_ints(mul(value(k, v), factors[v])), to_ints(mul(value(k + 16, v), factors[v]))));
        put(word, words);
    }
}

template <Size WIDTH, class Put> inline void shorten_columns(const float* x, Size stride, Size depth, Size count, float* scales, Put put) {
    if (count == WIDTH && depth % 32 == 0) shorten_columns<WIDTH, true>(x, stride, depth, count, scales, put);
    else shorten_columns<WIDTH, false>(x, stride, depth, count, scales, put);
}

// Up to two strips of a, for one block of the depth.
struct ShortRows {
    alignas(64) int32_t words[2 * STRIP * ROW_WORDS];  // a tile's lie together
    float scales[2 * STRIP];

    void read_by_rows(const float* a, Size stride, Size rows, Size depth) {
        for (Size r = 0; r < rows; r++) {
            prefetch(a + least(r + 1, rows - 1) * stride, depth);
            scales[r] = shorten_run(a + r * stride, depth, words + r * ROW_WORDS);
        }
        memset(words + rows * ROW_WORDS, 0, (round_up(rows, TILE_ROWS) - rows) * ROW_WORDS * 4);
    }

    void read_by_columns(const float* a, Size stride, Size rows, Size depth) {
        for (Size start = 0; start < rows; start += STRIP)
            shorten_columns<STRIP>(a + start, stride, depth, least(STRIP, rows - start), scales + start, [&](Size k, const int32_t* from) {
                UNROLL for (Size r = 0; r < STRIP; r += TILE_ROWS) memcpy(words + (start + r) * ROW_WORDS + k * TILE_ROWS, from + r, 4 * TILE_ROWS);
            });
    }
};

}  // namespace

// In words. For each block and each panel of columns: their scales, then [words][PANEL].
EXPORT Size KERNEL(shorts_size)(Size depth, Size columns) {
    return ceil_div(depth, block_depth(depth)) * (1 + block_depth(depth) / 2) * round_up(columns, PANEL);
}

// Packs b[depth][columns], or with `by_columns` b[columns][depth]. Its rows, as it is stored, lie `stride` apart.
EXPORT void KERNEL(pack_shorts)(Size threads, const float* b, Size stride, Size by_columns, Size depth, Size columns, int32_t* packed) {
    const Size block = block_depth(depth), panels = ceil_div(columns, PANEL), jobs = ceil_div(depth, block) * panels;
#pragma omp parallel for num_threads(int(threads)) if (depth * columns > WORTH_THREADS)
    for (Size job = 0; job < jobs; job++) {
        FlushToZero flush;
        const Size k = job / panels * block, n = job % panels * PANEL, deep = least(block, depth - k), wide = least(PANEL, columns - n);
        int32_t *const head = packed + job * (1 + block / 2) * PANEL, *const panel = head + PANEL;
        float scales[PANEL] = {};
        if (by_columns)
            for (Size start = 0; start < PANEL; start += 16) {  // a cache line of the panel at a time
                alignas(64) int32_t words[16][ROW_WORDS];
                for (Size j = start; j < start + 16; j++) {
                    prefetch(b + (n + least(j + 1, wide - 1)) * stride + k, deep);
                    if (j < wide) scales[j] = shorten_run(b + (n + j) * stride + k, deep, words[j - start]);
                    else memset(words[j - start], 0, sizeof words[0]);
                }
                for (Size word = 0; word < round_up(deep, 32) / 2; word += LANES)
                    for (Size j = 0; j < 16; j += LANES) transpose_words(&words[j][word], ROW_WORDS, panel + word * PANEL + start + j, PANEL);
            }
        else
            shorten_columns<PANEL>(b + k * stride + n, stride, deep, wide, scales,
                                   [&](Size word, const int32_t* from) { memcpy(panel + word * PANEL, from, 4 * PANEL); });
        memcpy(head, scales, sizeof scales);
    }
}

// c[rows][columns] = onto + a . b, where `onto` may be null or c itself, and has c's stride.
// With `lower`, only what lies on or below the diagonal is sure to be written.
EXPORT void KERNEL(short_product)(Size threads, const float* a, Size stride, Size by_columns, const int32_t* packed, Size rows, Size depth,
                                  Size columns, Size lower, const float* onto, float* c, Size c_stride) {
    const Size block = block_depth(depth), panels = ceil_div(columns, PANEL), panel_words = (1 + block / 2) * PANEL;
    // How the work is shared out changes no sum.
    const Size tall = rows >= 8 * STRIP * threads ? 2 * STRIP : STRIP, bands = ceil_div(rows, tall);
    const Size parts = least(ceil_div(4 * threads, bands), ceil_div(columns, 256)), share = ceil_div(panels, parts);
#pragma omp parallel for num_threads(int(threads)) schedule(dynamic) if (bands * parts > 1)
    for (Size job = bands * parts - 1; job >= 0; job--) {
        FlushToZero flush;
        const Size top = job / parts * tall, height = least(tall, rows - top), first = job % parts * share;
        const Size last = least(least(panels, first + share), lower ? ceil_div(top + height, PANEL) : panels);
        ShortRows left;
        for (Size k = 0; k < depth && first < last; k += block) {
            const Size deep = least(block, depth - k), words = round_up(deep, 32) / 2;
            if (by_columns) left.read_by_columns(a + k * stride + top, stride, height, deep);
            else left.read_by_rows(a + top * stride + k, stride, height, deep);
            const float* const before = k ? c : onto;
            for (Size p = first; p < last; p++) {
                const int32_t* const panel = packed + (k / block * panels + p) * panel_words;
                const Size wide = least(PANEL, columns - p * PANEL);
                for (Size t = 0; t < height; t += TILE_ROWS) {
                    const Size count = least(TILE_ROWS, height - t), corner = (top + t) * c_stride + p * PANEL;
                    prefetch_tile(c + corner, c_stride, count, wide);
                    if (before && before != c) prefetch_tile(before + corner, c_stride, count, wide);
                    Ints sums[TILE_ROWS * TILE_VECTORS];
                    (by_columns ? short_tile<1, TILE_ROWS> : short_tile<ROW_WORDS, 1>)(left.words + t * ROW_WORDS, panel + PANEL, words, sums);
                    finish_tile(sums, left.scales + t, panel, count, wide, before ? before + corner : nullptr, c + corner, c_stride);
                }
            }
        }
    }
}
