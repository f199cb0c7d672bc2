// int8 activations times ternary weights, exactly, with AVX2 and without multiplying. The exports are as in ternary_tiles.h.
//
// Three ternary weights make one of 27 sums of their inputs. For 32 tokens at once, those sums fill a table of 27 cache lines, and
// each output adds the line that its weights name: 96 products for two loads. The tables of 36 inputs stay in the first cache while
// the outputs stream by.
//
// Weights are packed as [word][outputs]. A word covers 12 inputs of a span: its byte i is 8 (a + 3 b + 9 c), for the codes of inputs
// i, i + 4 and i + 8.
#pragma once

namespace {

constexpr Size WORD_INPUTS = 12, ENTRIES = 27;
constexpr Size TOKENS = 32, FEW_TOKENS = 8;  // up to a few, multiplying is faster than filling the tables
constexpr Size CHUNK = 3;                    // words
constexpr Size CHUNKS_IN_SHORTS = 7;         // 252 x 128 stays below 2^15
constexpr Size MOST_OUTPUTS = 1024;          // of one job

// Lane i of half h holds tokens 16 h + i and 16 h + 8 + i.
struct alignas(64) Shorts {
    Ints half[2];
};

// Part of a product: some tokens and outputs, and one span of the inputs.
struct Slab {
    const int8_t* q;
    Size tokens, depth, span;
    const int32_t* packed;
    Size outputs, pitch;

    Size words() const { return ceil_div(span, WORD_INPUTS); }

    // x[i][t] is token t's i-th four inputs from that word on, or zeros where there are none.
    template <Size ROWS> void read(Size word, int32_t (&x)[3 * CHUNK][ROWS]) const {
        const Size at = word * WORD_INPUTS, count = least(3 * CHUNK, (span - at) / 4);
        if (tokens < ROWS || count < 3 * CHUNK) memset(x, 0, sizeof x);
        for (Size t = 0; t < tokens; t++) {
            for (Size i = 0; i < count; i++) memcpy(&x[i][t], q + t * depth + at + 4 * i, 4);
            prefetch_line(q + t * depth + at + 2 * CHUNK * WORD_INPUTS);
        }
    }
};

inline void fill_tables(const int32_t (&x)[3 * CHUNK][TOKENS], Size words, Shorts* tables) {
    for (Size word = 0; word < words; word++)
        for (int byte = 0; byte < 4; byte++, tables += ENTRIES)
            for (int h = 0; h < 2; h++) {
                const auto input = [&](Size i) {
                    const auto eight = [&](Size t) { return _mm256_srai_epi32(_mm256_slli_epi32(load_ints(&x[3 * word + i][t]), 24 - 8 * byte), 24); };
                    return pair(eight(16 * h), eight(16 * h + 8));
                };
                const auto plus = [](Ints sum, int code, Ints v) { return code == 1 ? sum : code ? add16(sum, v) : _mm256_sub_epi16(sum, v); };
                const Ints a = input(0), b = input(1), c = input(2);
                UNROLL for (int i = 0; i < 9; i++) {
                    const Ints sum = plus(plus(splat_int(0), i / 3, c), i % 3, b);
                    UNROLL for (int j = 0; j < 3; j++) tables[3 * i + j].half[h] = plus(sum, j, a);
                }
            }
}

enum Stage { OPENS = 1, CLOSES = 2, IS_FIRST = 4 };  // a run of 16-bit sums, which is added to totals[outputs][4] when it closes

template <int WORDS> NOINLINE void look_up(const Shorts* tables, const int32_t* packed, Size pitch, Size outputs, int stage, Shorts* runs, Ints* totals) {
    for (Size n = 0; n < outputs; n++) {
        tables = pinned(tables);  // or each table gets a pointer of its own
        Shorts run = stage & OPENS ? Shorts{} : Shorts{{runs[n].half[0], runs[n].half[1]}};
        UNROLL for (int word = 0; word < WORDS; word++) {
            const uint32_t bytes = uint32_t(packed[word * pitch + n]);
            UNROLL for (int i = 0; i < 4; i++) {
                Size entry = bytes >> 8 * i & 255;
                UNROLL for (int h = 0; h < 2; h++) {
                    entry = pinned(entry);  // so that each load scales it, which is free
                    add_to16(run.half[h], load_ints(reinterpret_cast<const char*>(tables[(4 * word + i) * ENTRIES].half + h) + 8 * entry));
                }
            }
        }
        if (stage & CLOSES) {
            UNROLL for (int v = 0; v < 4; v++) {
                const Ints wide = dot_shorts(run.half[v / 2], splat_int(1 << v % 2 * 16));
                totals[4 * n + v] = stage & IS_FIRST ? wide : add32(wide, totals[4 * n + v]);
            }
        } else {
            UNROLL for (int h = 0; h < 2; h++) runs[n].half[h] = run.half[h];
        }
    }
}

// totals[outputs][TOKENS]
inline void sum_by_tables(const Slab& slab, Ints* totals) {
    Shorts tables[4 * CHUNK * ENTRIES], runs[MOST_OUTPUTS];
    for (Size word = 0, chunk = 0; word < slab.words(); word += CHUNK, chunk++) {
        alignas(64) int32_t x[3 * CHUNK][TOKENS];
        const Size words = least(CHUNK, slab.words() - word), place = chunk % CHUNKS_IN_SHORTS;
        slab.read(word, x);
        fill_tables(x, words, tables);
        const bool closes = place == CHUNKS_IN_SHORTS - 1 || word + words == slab.words();
        const auto add = words == 3 ? look_up<3> : words == 2 ? look_up<2> : look_up<1>;
        add(tables, slab.packed + word * slab.pitch, slab.pitch, slab.outputs, OPENS * !place | CLOSES * closes | IS_FIRST * (chunk == place), runs, totals);
    }
}

// The three codes in each byte of packed words.
inline void decode(Ints words, Ints* codes) {
    const Ints entry = shift_right<3>(words), late = _mm256_cmpgt_epi8(entry, _mm256_set1_epi8(8)), last = _mm256_cmpgt_epi8(entry, _mm256_set1_epi8(17));
    codes[2] = _mm256_abs_epi8(_mm256_add_epi8(late, last));
    const Ints rest = _mm256_sub_epi8(entry, add32(codes[2], shift_left<3>(codes[2])));
    codes[0] = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 0, 0, 0, 0, 0, 0)), rest);
    codes[1] = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_setr_epi8(0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0)), rest);
}

// totals[outputs / PANEL][FEW_TOKENS][PANEL]. A token's own sum, subtracted at the start, undoes the codes' offset.
inline void sum_by_products(const Slab& slab, Ints* totals) {
    const auto total = [=](Size t, Size n) -> Ints& { return totals[(n / PANEL * FEW_TOKENS + t) * TILE_VECTORS + n / LANES % TILE_VECTORS]; };
    for (Size t = 0; t < slab.tokens; t++) {
        const Ints start = splat_int(-sum_of_bytes(slab.q + t * slab.depth, slab.span));
        for (Size n = 0; n < slab.outputs; n += LANES) total(t, n) = start;
    }
    for (Size word = 0; word < slab.words(); word += CHUNK) {
        int32_t x[3 * CHUNK][FEW_TOKENS];
        slab.read(word, x);
        const int32_t* rows[CHUNK];  // past the last word, any codes will do
        for (Size i = 0; i < CHUNK; i++) rows[i] = slab.packed + least(word + i, slab.words() - 1) * slab.pitch;
        for (Size n = 0; n < slab.outputs; n += LANES) {
            Ints codes[3 * CHUNK];
            UNROLL for (Size i = 0; i < CHUNK; i++) decode(load_ints(rows[i] + n), codes + 3 * i), prefetch_line(rows[i] + CHUNK * slab.pitch + n);
            for (Size t = 0; t < slab.tokens; t++) {
                Ints run = splat_int(0);
                UNROLL for (Size i = 0; i < 3 * CHUNK; i++) add_byte_products(run, codes[i], splat_int(x[i][t]));
                total(t, n) = add32(total(t, n), run_total(run));
            }
        }
    }
}

inline Size spin_ternary(const int32_t* zeros, const Wish*, Ints* sums) {
    look_up<CHUNK>(reinterpret_cast<const Shorts*>(zeros), zeros, 0, 32, 0, reinterpret_cast<Shorts*>(sums), nullptr);
    return 32 * TOKENS * CHUNK * WORD_INPUTS;
}

}  // namespace

EXPORT Size KERNEL(ternary_size)(Size outputs, Size depth, Size span) { return 4 * round_up(outputs, PANEL) * ceil_div(depth, span) * ceil_div(span, WORD_INPUTS); }

EXPORT void KERNEL(pack_ternary)(Size threads, const int8_t* codes, Size outputs, Size depth, Size span, Size transposed, uint8_t* packed) {
    const Size pitch = round_up(outputs, PANEL), words = ceil_div(span, WORD_INPUTS), groups = ceil_div(depth, span);
    const Size output_step = transposed ? 1 : depth, depth_step = transposed ? outputs : 1;
    parallel_for(threads_for(outputs * depth, threads), outputs, 4 * PANEL, [=](Size first) {
        for (Size word = 0; word < groups * words; word++) {
            const Size k = word / words * span + word % words * WORD_INPUTS, count = least(WORD_INPUTS, depth - k);  // those of the next span meet zeros
            for (Size n = first; n < least(pitch, first + 4 * PANEL); n += LANES) {
                const int8_t* const from = codes + n * output_step + k * depth_step;
                uint8_t* const to = packed + 4 * (word * pitch + n);
                if (n + LANES > outputs || count < WORD_INPUTS) {
                    for (Size j = 0; j < LANES; j++) {
                        const auto code = [&](Size i) { return n + j < outputs && i < count ? from[j * output_step + i * depth_step] : 1; };
                        for (Size i = 0; i < 4; i++) to[4 * j + i] = uint8_t(8 * code(i) + 24 * code(i + 4) + 72 * code(i + 8));
                    }
                } else if (transposed) {
                    const auto entry = [&](Size i) {
                        const auto row = [&](Size at) { return _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from + at * outputs)); };
                        const auto thrice = [](__m128i v) { return _mm_add_epi8(v, _mm_add_epi8(v, v)); };
                        return _mm_slli_epi16(_mm_add_epi8(row(i), thrice(_mm_add_epi8(row(i + 4), thrice(row(i + 8))))), 3);
                    };
                    const __m128i low = _mm_unpacklo_epi8(entry(0), entry(1)), high = _mm_unpacklo_epi8(entry(2), entry(3));
                    store_ints(to, _mm256_set_m128i(_mm_unpackhi_epi16(low, high), _mm_unpacklo_epi16(low, high)));
                } else {
                    for (Size j = 0; j < LANES; j++) {
                        uint32_t four[3];
                        memcpy(four, from + j * depth, sizeof four);
                        const uint32_t entries = 8 * (four[0] + 3 * (four[1] + 3 * four[2]));
                        memcpy(to + 4 * j, &entries, 4);
                    }
                }
            }
        }
    });
}

EXPORT void KERNEL(ternary_product)(Size threads, const int8_t* q, const float* scales, const uint8_t* packed, const float* output_scales,
                                    Size tokens, Size outputs, Size depth, Size span, const float* onto, float* y) {
    const Size pitch = round_up(outputs, PANEL), groups = depth / span, blocks = ceil_div(tokens, TOKENS);
    const Size parts = round_up(ceil_div(outputs, MOST_OUTPUTS), blocks < threads ? threads : 1);
    const Size width = round_up(ceil_div(outputs, parts), PANEL), strips = ceil_div(outputs, width);
    parallel_for(threads_for(tokens * outputs * depth / 8, threads), blocks * strips, 1, [=](Size job) {
        for (Size group = 0; group < groups; group++) {
            const Size start = job / strips * TOKENS, first = job % strips * width;
            const int32_t* const words = reinterpret_cast<const int32_t*>(packed) + group * ceil_div(span, WORD_INPUTS) * pitch + first;
            const Slab slab{q + start * depth + group * span, least(TOKENS, tokens - start), depth, span, words, least(width, pitch - first), pitch};
            const bool is_few = slab.tokens <= FEW_TOKENS;
            alignas(64) Ints totals[MOST_OUTPUTS * TOKENS / LANES];
            is_few ? sum_by_products(slab, totals) : sum_by_tables(slab, totals);
            const float* const before = group ? y : onto;
            float column_scales[MOST_OUTPUTS];
            for (Size n = 0; n < slab.outputs; n++) column_scales[n] = output_scales && first + n < outputs ? output_scales[(first + n) * groups + group] : 1;
            for (Size t = 0; t < slab.tokens; t += LANES)
                for (Size n = 0; n < slab.outputs; n += PANEL) {
                    Ints tile[LANES * TILE_VECTORS];
                    for (Size v = 0; v < TILE_VECTORS && !is_few; v++) transpose_words(totals + ((n + v * LANES) * TOKENS + t) / LANES, TOKENS, tile + v, PANEL);
                    const Size at = (start + t) * outputs + first + n;
                    const Corner corner{least(LANES, slab.tokens - t), least(PANEL, outputs - first - n), before ? before + at : nullptr, y + at, outputs};
                    corner.put_scaled(is_few ? totals + n * FEW_TOKENS / LANES : tile, scales + start + t, column_scales + n);
                }
        }
    });
}
