// Matrix products in block-scaled 8-bit integers, which are twice as fast as 16-bit ones and good to about 2%.
//
// The depth is cut into runs of 128, and each row of a and column of b has a scale for each run. Within each 64 of the depth,
// word j holds values j, j + 16, j + 32 and j + 48. Without VNNI, the products of a word's first two bytes and of its last two add up
// in 16 bits each. So either half of a run is scaled to a Euclidean length of at most 177, or 181 once it is rounded, and by
// Cauchy and Schwarz neither sum can pass 181^2 < 2^15.
//
// The byte product wants one unsigned side, so b is held plus 64, and a's sums start at what undoes that. They may wrap around on the way.
#pragma once

namespace {

constexpr Size RUN = 128, RUN_WORDS = RUN / 4, RUNS = DEPTH_BLOCK / RUN;
constexpr float HALF_LENGTH = 177;
constexpr int32_t OFFSETS = 0x40404040;

inline Size byte_words(Size depth) { return round_up(depth, 64) / 4; }

// IS_RIGHT: of b, whose values stop at 63, so that two products of 127 x 127 are the most that one instruction adds.
template <bool IS_RIGHT> struct Run {
    Floats low = splat(0), high = splat(0);  // the halves' sums of squares
    Ints top = splat_int(0);

    void take(Floats a, Floats b, Floats c, Floats d) {
        low = fused(a, a, fused(b, b, low)), high = fused(c, c, fused(d, d, high));
        top = max32(top, max32(max32(magnitude(a), magnitude(b)), max32(magnitude(c), magnitude(d))));
    }

    Floats scales() const {
        const Floats length = larger(splat(SHORTEST), root(larger(low, high)));
        return larger(divide(length, splat(HALF_LENGTH)), divide(from_bits(top), splat(IS_RIGHT ? 63 : 127)));
    }

    // While the bytes are added, none may be negative.
    static Ints words(Floats a, Floats b, Floats c, Floats d, Floats factors) {
        const auto whole = [=](Floats x) { return to_ints(mul(x, factors)); };
        const Ints sum = add32(add32(whole(a), shift_left<8>(whole(b))), add32(shift_left<16>(whole(c)), shift_left<24>(whole(d))));
        const Ints signs = splat_int(int32_t(0x80808080u));
        return IS_RIGHT ? add32(sum, splat_int(OFFSETS)) : xor_bits(add32(sum, signs), signs);
    }
};

// Lane i of the result is x[i]'s lanes joined. x is overwritten.
template <class Join> inline Ints fold(Ints (&x)[LANES], Join join) {
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) {
            Ints low, high;
            interleave(x[i], x[i + half], low, high);
            x[i] = join(low, high);
        }
    return x[0];
}

// One run of `count` <= LANES lines, to words[LANES][pitch]; the other lines are zeros. WHOLE: nothing needs a mask.
template <bool IS_RIGHT, bool WHOLE>
NOINLINE void narrow_along(const Lines x, Size count, Size depth, const Lines next, int32_t* words, Size pitch, float* scales, int32_t* starts) {
    const auto each_word = [&](Size line, auto body) {
        const auto value = [&](Size at) { return WHOLE || (line < count && at < depth) ? x.get(line, at, WHOLE ? LANES : depth - at) : splat(0); };
        UNROLL for (Size word = 0; word < RUN_WORDS; word += LANES) {
            const Size k = word / 16 * 64 + word % 16;
            body(word, value(k), value(k + 16), value(k + 32), value(k + 48));
        }
    };
    Ints lows[LANES], highs[LANES], tops[LANES];
    for (Size line = 0; line < LANES; line++) {
        Run<IS_RIGHT> run;
        each_word(line, [&](Size, auto... four) { run.take(four...); });
        lows[line] = bits_of(run.low), highs[line] = bits_of(run.high), tops[line] = run.top;
        next.expect(line, RUN / 2);
    }
    const auto sum = [](Ints a, Ints b) { return bits_of(add(from_bits(a), from_bits(b))); };
    const Run<IS_RIGHT> all{from_bits(fold(lows, sum)), from_bits(fold(highs, sum)), fold(tops, [](Ints a, Ints b) { return max32(a, b); })};
    float factors[LANES];
    store(scales, all.scales()), store(factors, divide(splat(1), all.scales()));
    for (Size line = 0; line < LANES; line++) {
        Ints offset = splat_int(0);
        each_word(line, [&](Size word, auto... four) {
            const Ints bytes = Run<IS_RIGHT>::words(four..., splat(factors[line]));
            store_ints(words + line * pitch + word, bytes);
            if (!IS_RIGHT) add_byte_products(offset, splat_int(OFFSETS), bytes);
        });
        tops[line] = offset;
        next.from(0, RUN / 2).expect(line, RUN / 2);
    }
    if (!IS_RIGHT) store_ints(starts, negated_run(fold(tops, [](Ints a, Ints b) { return add_runs(a, b); })));
}

template <bool IS_RIGHT> inline void narrow_along(Lines x, Size count, Size depth, Lines next, int32_t* words, Size pitch, float* scales, int32_t* starts) {
    (count >= LANES && depth >= RUN ? narrow_along<IS_RIGHT, true> : narrow_along<IS_RIGHT, false>)(x, count, depth, next, words, pitch, scales, starts);
}

// One run that crosses `depth` lines, for `count` <= WIDTH of their places, to words[RUN_WORDS][WIDTH]. More lines may follow.
template <bool IS_RIGHT, Size WIDTH, bool WHOLE, class Source>
NOINLINE void narrow_across(const Source x, Size count, Size depth, int32_t* words, float* scales, int32_t* starts) {
    constexpr int VECTORS = WIDTH / LANES;
    const auto each_word = [&](Size lead, auto body) {
        for (Size word = 0; word < RUN_WORDS; word++) {
            const Size k = word / 16 * 64 + word % 16;
            if (const Size line = lead + 2 * word; line + 1 < depth) x.expect(line, WIDTH), x.expect(line + 1, WIDTH);
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const auto value = [&](Size line) {
                    return WHOLE || (line < depth && v * LANES < count) ? x.get(line, v * LANES, WHOLE ? LANES : count - v * LANES) : splat(0);
                };
                body(word, v, value(k), value(k + 16), value(k + 32), value(k + 48));
            }
        }
    };
    Run<IS_RIGHT> runs[VECTORS];
    each_word(RUN / 2, [&](Size, int v, auto... four) { runs[v].take(four...); });
    Floats factors[VECTORS];
    Ints offsets[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) {
        store(scales + v * LANES, runs[v].scales());
        factors[v] = divide(splat(1), runs[v].scales()), offsets[v] = splat_int(0);
    }
    each_word(RUN, [&](Size word, int v, auto... four) {
        const Ints bytes = Run<IS_RIGHT>::words(four..., factors[v]);
        store_ints(words + word * WIDTH + v * LANES, bytes);
        if (!IS_RIGHT) add_byte_products(offsets[v], splat_int(OFFSETS), bytes);
    });
    UNROLL for (int v = 0; v < VECTORS && !IS_RIGHT; v++) store_ints(starts + v * LANES, negated_run(offsets[v]));
}

template <bool IS_RIGHT, Size WIDTH, class Source> inline void narrow_across(Source x, Size count, Size depth, int32_t* words, float* scales, int32_t* starts) {
    (count >= WIDTH && depth >= RUN ? narrow_across<IS_RIGHT, WIDTH, true, Source> : narrow_across<IS_RIGHT, WIDTH, false, Source>)(x, count, depth, words, scales, starts);
}

// totals[6][PANEL] += one run of a . panel, scaled. a's word (r, k) lies at r * ROW_STEP + k * DEPTH_STEP.
template <Size ROW_STEP, Size DEPTH_STEP>
NOINLINE void byte_tile(const int32_t* a, const int32_t* starts, const float* row_scales, const int32_t* panel, Size words, const Wish* wishes, Floats* totals) {
    Ints run[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int r = 0; r < TILE_ROWS; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) run[r][v] = splat_int(starts[r]);
    const int32_t *at = panel + PANEL, *const end = at + words * PANEL;
    do {
        Ints b[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) b[v] = load_ints(at + v * LANES);
        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            const Ints word = splat_int(a[r * ROW_STEP]);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) add_byte_products(run[r][v], b[v], word);
        }
        a += DEPTH_STEP;
        prefetch_line(*wishes++);
    } while ((at += PANEL) != end);
    UNROLL for (int r = 0; r < TILE_ROWS; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            Floats& total = totals[r * TILE_VECTORS + v];
            total = fused(mul(to_floats(run_total(run[r][v])), splat(row_scales[r])), from_bits(load_ints(panel + v * LANES)), total);
        }
}

// A panel is, for each run: its columns' scales, then [RUN_WORDS][PANEL].
struct ByteBand {
    static constexpr Size UNIT = RUN, PANEL_RUN = (1 + RUN_WORDS) * PANEL;
    static Size panel_size(Size block) { return block / RUN * PANEL_RUN; }

    // A strip's run is [STRIP][RUN_WORDS], or from columns [RUN_WORDS][STRIP].
    alignas(64) int32_t words[BAND / STRIP][RUNS][STRIP * RUN_WORDS];
    int32_t starts[RUNS][BAND];
    float scales[RUNS][BAND];

    void read_by_rows(Lines a, Size rows, Size depth) {
        for (Size r = 0; r < round_up(rows, TILE_ROWS); r += LANES)
            for (Size k = 0, run = 0; k < depth; k += RUN, run++) {
                const Lines next = k + RUN < depth ? a.from(r, k + RUN) : a.from(r + LANES, 0);
                narrow_along<false>(a.from(r, k), rows - r, depth - k, next, words[r / STRIP][run] + r % STRIP * RUN_WORDS, RUN_WORDS, scales[run] + r, starts[run] + r);
            }
    }

    void read_by_columns(Lines a, Size rows, Size depth) {
        for (Size r = 0; r < rows; r += STRIP)
            for (Size k = 0, run = 0; k < depth; k += RUN, run++)
                narrow_across<false, STRIP>(a.from(k, r), rows - r, depth - k, words[r / STRIP][run], scales[run] + r, starts[run] + r);
    }

    template <bool BY_COLUMNS> void multiply(Size row, const int32_t* panel, Size depth, const Wish* wishes, const Corner& corner) const {
        constexpr Size ROW_STEP = BY_COLUMNS ? 1 : RUN_WORDS, DEPTH_STEP = BY_COLUMNS ? STRIP : 1;
        Floats totals[TILE];
        UNROLL for (Floats& total : totals) total = splat(0);
        for (Size k = 0, run = 0; k < depth; k += RUN, run++)
            byte_tile<ROW_STEP, DEPTH_STEP>(words[row / STRIP][run] + row % STRIP * ROW_STEP, starts[run] + row, scales[run] + row, panel + run * PANEL_RUN,
                                            byte_words(least(RUN, depth - k)), wishes + run * RUN_WORDS, totals);
        corner.put([&](Size r, int v) { return totals[r * TILE_VECTORS + v]; });
    }
};

// Rows of int8, each with a scale, read as floats.
struct ScaledBytes {
    const int8_t* q;
    Size stride;
    const float* scales;

    ScaledBytes from(Size line, Size at) const { return {q + line * stride + at, stride, scales + line}; }
    Floats get(Size line, Size at, Size left) const { return mul(to_floats(load_bytes(q + line * stride + at, left)), splat(scales[line])); }
    void expect(Size line, Size) const { prefetch_line(q + line * stride); }
};

template <class Source> void pack_across(Source b, Size depth, Size width, int32_t* panel) {
    for (Size k = 0; k < depth; k += RUN, panel += ByteBand::PANEL_RUN) {
        float scales[PANEL];
        narrow_across<true, PANEL>(b.from(k, 0), width, depth - k, panel + PANEL, scales, nullptr);
        memcpy(panel, scales, sizeof scales);
    }
}

inline void pack_along(Lines b, Size depth, Size width, int32_t* panel) {
    for (Size j = 0; j < PANEL; j += LANES)
        for (Size k = 0; k < depth; k += RUN) {
            alignas(64) int32_t words[LANES * RUN_WORDS];
            float scales[LANES];
            int32_t* const run = panel + k / RUN * ByteBand::PANEL_RUN + j;
            narrow_along<true>(b.from(j, k), width - j, depth - k, k + RUN < depth ? b.from(j, k + RUN) : b.from(j + LANES, 0), words, RUN_WORDS, scales, nullptr);
            memcpy(run, scales, sizeof scales);
            for (Size word = 0; word < RUN_WORDS; word += LANES) transpose_words(words + word, RUN_WORDS, run + (1 + word) * PANEL, PANEL);
        }
}

}  // namespace

// These three are as their namesakes in gemm_i16.h.
EXPORT Size KERNEL(packed_size_i8)(Size depth, Size columns) { return packed_size<ByteBand>(depth, columns); }

EXPORT void KERNEL(pack_i8)(Size threads, const float* b, Size stride, Size by_columns, Size depth, Size columns, int32_t* packed) {
    pack_panels<ByteBand>(threads, depth, columns, packed, [=](Size k, Size deep, Size n, Size wide, int32_t* panel) {
        by_columns ? pack_along(Lines{b, stride}.from(n, k), deep, wide, panel) : pack_across(Lines{b, stride}.from(k, n), deep, wide, panel);
    });
}

EXPORT void KERNEL(gemm_i8)(Size threads, const float* a, Size stride, Size by_columns, const int32_t* packed, Size rows, Size depth,
                                  Size columns, Size lower, const float* onto, Size onto_stride, float* c, Size c_stride) {
    multiply_in_bands<ByteBand>(threads, {a, stride}, by_columns, packed, rows, depth, columns, lower, onto, onto_stride, c, c_stride);
}

// Packs b = q[depth][stride] * row_scales[depth].
EXPORT void KERNEL(repack_i8)(Size threads, const int8_t* q, Size stride, const float* row_scales, Size depth, Size columns, int32_t* packed) {
    pack_panels<ByteBand>(threads, depth, columns, packed, [=](Size k, Size deep, Size n, Size wide, int32_t* panel) {
        pack_across(ScaledBytes{q, stride, row_scales}.from(k, n), deep, wide, panel);
    });
}
