// Rounds a frozen matrix, and what it multiplies, to 8 bits with one scale a row. gemm_packed.h has the product.
//
// Without VNNI, bytes are multiplied in pairs and added up in 16 bits. Two limits on the scales keep that exact, and every
// instruction set obeys them, so that all multiply the same integers:
//  - Two neighbours in a token's row sum to at most 128 in size. A weight is held plus 128, and 255 x 128 < 2^15.
//  - The depth is cut into runs of 64. Half of a run, the first or the last two bytes of each word, shares a 16-bit sum.
//    The Euclidean lengths of a weight's half and of a token's half have a product below 2^15, and so has that sum
//    (Cauchy and Schwarz).
#pragma once

namespace {

constexpr Size PACKED_RUN = 64;
constexpr float ROUNDING_LENGTH = 2.84f;  // the most that rounding adds to a half's length: sqrt(32) / 2
constexpr float LONGEST_HALF = 178;       // (178 + 2.84)^2 < 2^15
constexpr float SMALLEST_SCALE = 1e-30f;

// A packed row is its rotated weights as int8, and then this.
struct Trailer {
    float scale;
    float gradient_limit;  // on the length of a half of a token's gradient, in this run of 64 rows
};

struct PackedRows {
    const int8_t* bytes;
    Size width;

    const int8_t* row(Size r) const { return bytes + r * (width + Size(sizeof(Trailer))); }
    Trailer trailer(Size r) const { return ggml::read<Trailer>(row(r) + width); }
};

// One run of six tokens, as a tile reads it.
struct TokenRun {
    int8_t bytes[TILE_ROWS][PACKED_RUN];
    int32_t starts[TILE_ROWS];  // the sums begin at these, which undo the weights' offset
};

// The greater of the squared lengths of a run's halves.
inline float half_square(const float* run) {
    Floats squares = splat(0);
    UNROLL for (Size i = 0; i < PACKED_RUN; i += LANES) squares = fused(load(run + i), load(run + i), squares);
    float lanes[LANES];
    store(lanes, squares);
    UNROLL for (int width = LANES / 2; width >= 4; width /= 2)
        UNROLL for (int i = 0; i < width; i++) lanes[i] += lanes[i + width];
    const float first = lanes[0] + lanes[1], last = lanes[2] + lanes[3];
    return first > last ? first : last;
}

// The least scale at which the row keeps both limits. `limit(run)` is that on a half's length. x[width] must be 0.
template <bool IS_TOKEN, class Limit> inline float least_scale(const float* x, Size width, Limit limit) {
    Ints top = splat_int(0);
    float square = 0;
    for (Size run = 0; run < width / PACKED_RUN; run++, x += PACKED_RUN) {
        UNROLL for (Size i = 0; i < PACKED_RUN; i += LANES) {
            const Ints size = magnitude(load(x + i));
            top = max32(top, IS_TOKEN ? magnitude(add(from_bits(size), from_bits(magnitude(load(x + i + 1))))) : size);
        }
        const float own = half_square(x) * (1 / (limit(run) * limit(run)));
        square = own > square ? own : square;
    }
    const float by_length = sqrtf(square) + SMALLEST_SCALE, by_size = max_magnitude(top) / 127;
    return by_length > by_size ? by_length : by_size;  // a NaN stays
}

// Rounds token t into its place among the runs, and returns its scale. x has room for one more value.
template <class Limit> inline float round_token(float* x, Size width, Limit limit, Size t, TokenRun* runs) {
    x[width] = 0;
    const float scale = least_scale<true>(x, width, limit);
    const Floats factor = splat(1 / scale);
    const Size count = width / PACKED_RUN, r = t % TILE_ROWS;
    runs += t / TILE_ROWS * count;
    for (Size run = 0; run < count; run++, x += PACKED_RUN)
        UNROLL for (Size i = 0; i < PACKED_RUN; i += 4 * LANES) {
            const auto whole = [&](int v) { return to_ints(mul(load(x + i + v * LANES), factor)); };
            store_ints(runs[run].bytes[r] + i, bytes_of(whole(0), whole(1), whole(2), whole(3)));
        }
    int32_t whole_row = 0;
    for (Size run = 0; run < count && WEIGHT_OFFSETS; run++) {
        Ints offsets = splat_int(0);
        UNROLL for (Size i = 0; i < PACKED_RUN; i += 4 * LANES) add_byte_products(offsets, splat_int(WEIGHT_OFFSETS), load_ints(runs[run].bytes[r] + i));
        runs[run].starts[r] = joined_runs(negated_run(offsets));
        if (HAS_DOT_PRODUCT) whole_row += runs[run].starts[r];
    }
    if (HAS_DOT_PRODUCT) runs[0].starts[r] = whole_row;  // its sums go on from run to run
    return scale;
}

// Calls round(t, scratch) for each token. The rest of the last tile is zeros.
template <class Round> inline void round_tokens(Size threads, Size tokens, Size columns, TokenRun* runs, float* scratch, Round round) {
    const Size tiles = ceil_div(tokens, TILE_ROWS), count = padded_width(columns) / PACKED_RUN;
    memset(runs + (tiles - 1) * count, 0, count * sizeof(TokenRun));
    parallel_for(threads_for(tokens * columns, threads), tiles, 1, [=](Size tile) {
        FlushToZero flush;
        for (Size t = tile * TILE_ROWS; t < least(tokens, (tile + 1) * TILE_ROWS); t++) round(t, RowScratch(scratch, columns));
    });
}

inline float input_limit(Size) { return LONGEST_HALF; }

}  // namespace

// From rows of any ggml type, floats included.
EXPORT void KERNEL(pack_rows)(Size threads, Size type, const int8_t* source, Size rows, Size columns, int8_t* packed, float* scratch) {
    const Size width = padded_width(columns), source_bytes = ggml::row_bytes(type, columns), row_bytes = width + sizeof(Trailer);
    parallel_for(threads, rows, PACKED_RUN, [=](Size first) {
        FlushToZero flush;
        const RowScratch own(scratch, columns);
        float *const rotated = own.rows[0], *const plain = own.rows[1], scales[PACKED_RUN];
        const Size count = least(PACKED_RUN, rows - first);
        for (int half = 0; half < 2; half++) memset(own.rows[2 + half], 0, width * sizeof(float));
        for (Size r = 0; r < count; r++) {
            ggml::dequantize_row(type, source + (first + r) * source_bytes, columns, plain);
            rotate_row(plain, columns, rotated, plain);
            scales[r] = least_scale<false>(rotated, width, input_limit);
            // The backward product's depth runs down the columns, and so do these squared lengths.
            float* const squares = own.rows[2 + r / 2 % 2];
            int8_t* const row = packed + (first + r) * row_bytes;
            const Floats factor = splat(1 / scales[r]);
            for (Size i = 0; i < width; i += 4 * LANES) {
                Ints whole[4];
                UNROLL for (int v = 0; v < 4; v++) {
                    const Size at = i + v * LANES;
                    whole[v] = to_ints(mul(load(rotated + at), factor));
                    store(squares + at, fused(to_floats(whole[v]), to_floats(whole[v]), load(squares + at)));
                }
                store_ints(row + i, bytes_of(whole[0], whole[1], whole[2], whole[3]));
            }
        }
        Floats longest = splat(1);
        for (Size i = 0; i < width; i += LANES) longest = larger(longest, larger(load(own.rows[2] + i), load(own.rows[3] + i)));
        const float limit = 32767 / sqrtf(max_of(longest)) - ROUNDING_LENGTH;
        for (Size r = 0; r < count; r++) {
            const Trailer trailer{scales[r], limit};
            memcpy(packed + (first + r) * row_bytes + width, &trailer, sizeof trailer);
        }
    });
}

EXPORT void KERNEL(round_inputs)(Size threads, const float* x, Size tokens, Size columns, TokenRun* runs, float* scales, float* scratch) {
    round_tokens(threads, tokens, columns, runs, scratch, [=](Size t, const RowScratch& own) {
        rotate_row(x + t * columns, columns, own.rows[0], own.rows[1]);
        scales[t] = round_token(own.rows[0], padded_width(columns), input_limit, t, runs);
    });
}

// dy[tokens][rows] times the packed rows' scales. `row_factors` is scratch, of twice the padded count of rows.
static void round_gradients(Size threads, const float* dy, Size stride, Size tokens, const int8_t* packed, Size rows, Size width,
                            TokenRun* runs, float* scales, float* row_factors, float* scratch) {
    const Size depth = padded_width(rows);
    float* const limits = row_factors + depth;
    for (Size r = 0; r < rows; r++) {
        const Trailer trailer = PackedRows{packed, width}.trailer(r);
        row_factors[r] = trailer.scale;
        limits[r / PACKED_RUN] = trailer.gradient_limit;
    }
    round_tokens(threads, tokens, rows, runs, scratch, [=](Size t, const RowScratch& own) {
        float* const scaled = own.rows[0];
        each_vector(rows, [&](Size i, Size left) { store(scaled + i, mul(load(dy + t * stride + i, left), load(row_factors + i, left))); });
        memset(scaled + rows, 0, (depth - rows) * sizeof(float));
        scales[t] = round_token(scaled, depth, [=](Size run) { return limits[run]; }, t, runs);
    });
}
