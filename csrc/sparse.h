// Products with a matrix[outputs][inputs] that has `count` entries in each row, at fixed places.
//
// A band of tokens is transposed, so that an entry takes a few whole vectors. The tokens are cut into SPARSE_PARTS
// parts, each with its own scratch and its own sum of the entries' gradient.
#pragma once

namespace {

constexpr Size SPARSE_PARTS = 8, SPARSE_BAND = 32;
constexpr int BAND_VECTORS = SPARSE_BAND / LANES;

// turned[width][SPARSE_BAND] = x[tokens][width] transposed, and zeros past the last token.
inline void turn_band(const float* x, Size stride, Size tokens, Size width, float* turned) {
    const Size whole = tokens == SPARSE_BAND ? width / LANES * LANES : 0;
    for (Size k = 0; k < whole; k += LANES)
        for (Size t = 0; t < SPARSE_BAND; t += LANES) transpose_words(x + t * stride + k, stride, turned + k * SPARSE_BAND + t, SPARSE_BAND);
    for (Size k = whole; k < width; k++)
        for (Size t = 0; t < SPARSE_BAND; t++) turned[k * SPARSE_BAND + t] = t < tokens ? x[t * stride + k] : 0;
}

// y[tokens][width] += turned[width][SPARSE_BAND] transposed.
inline void add_band(const float* turned, Size tokens, Size width, float* y, Size stride) {
    const Size whole = tokens == SPARSE_BAND ? width / LANES * LANES : 0;
    for (Size k = 0; k < whole; k += LANES)
        for (Size t = 0; t < SPARSE_BAND; t += LANES) {
            float square[LANES * LANES];
            transpose_words(turned + k * SPARSE_BAND + t, SPARSE_BAND, square, LANES);
            for (Size i = 0; i < LANES; i++) store(y + (t + i) * stride + k, add(load(y + (t + i) * stride + k), load(square + i * LANES)));
        }
    for (Size k = whole; k < width; k++)
        for (Size t = 0; t < tokens; t++) y[t * stride + k] += turned[k * SPARSE_BAND + t];
}

// Calls body(part, first token, tokens) for each band.
template <class Body> inline void each_band(Size threads, Size tokens, Body body) {
    const Size share = round_up(ceil_div(tokens, SPARSE_PARTS), SPARSE_BAND);
    parallel_for(threads, SPARSE_PARTS, 1, [=](Size part) {
        for (Size t = part * share; t < least(tokens, (part + 1) * share); t += SPARSE_BAND) body(part, t, least(SPARSE_BAND, tokens - t));
    });
}

}  // namespace

// y += x times the transposed matrix. The scratch is [SPARSE_PARTS][inputs][SPARSE_BAND].
EXPORT void KERNEL(sparse_product)(Size threads, const float* x, Size x_stride, const int32_t* places, const float* values, Size tokens, Size outputs,
                                   Size inputs, Size count, float* y, Size y_stride, float* scratch) {
    each_band(threads, tokens, [=](Size part, Size t, Size band) {
        float* const turned = scratch + part * inputs * SPARSE_BAND;
        turn_band(x + t * x_stride, x_stride, band, inputs, turned);
        for (Size top = 0; top < outputs; top += LANES) {
            float sums[LANES * SPARSE_BAND];
            for (Size n = top; n < least(outputs, top + LANES); n++) {
                Floats sum[BAND_VECTORS];
                UNROLL for (Floats& each : sum) each = splat(0);
                for (Size e = n * count; e < (n + 1) * count; e++)
                    UNROLL for (int v = 0; v < BAND_VECTORS; v++) sum[v] = fused(splat(values[e]), load(turned + places[e] * SPARSE_BAND + v * LANES), sum[v]);
                UNROLL for (int v = 0; v < BAND_VECTORS; v++) store(sums + (n - top) * SPARSE_BAND + v * LANES, sum[v]);
            }
            add_band(sums, band, least(LANES, outputs - top), y + t * y_stride + top, y_stride);
        }
    });
}

// dx += dy times the matrix, and dvalues[SPARSE_PARTS][outputs][count] += its part of the entries' gradient.
// The scratch is [SPARSE_PARTS][2][inputs][SPARSE_BAND].
EXPORT void KERNEL(sparse_gradients)(Size threads, const float* x, Size x_stride, const int32_t* places, const float* values, Size tokens, Size outputs,
                                     Size inputs, Size count, const float* dy, Size dy_stride, float* dx, float* dvalues, float* scratch) {
    each_band(threads, tokens, [=](Size part, Size t, Size band) {
        float *const turned = scratch + 2 * part * inputs * SPARSE_BAND, *const sums = turned + inputs * SPARSE_BAND;
        turn_band(x + t * x_stride, x_stride, band, inputs, turned);
        memset(sums, 0, 4 * inputs * SPARSE_BAND);
        for (Size top = 0; top < outputs; top += LANES) {
            float rows[LANES * SPARSE_BAND];
            turn_band(dy + t * dy_stride + top, dy_stride, band, least(LANES, outputs - top), rows);
            for (Size n = top; n < least(outputs, top + LANES); n++)
                for (Size e = n * count; e < (n + 1) * count; e++) {
                    Floats total = splat(0);
                    UNROLL for (int v = 0; v < BAND_VECTORS; v++) {
                        const Size at = places[e] * SPARSE_BAND + v * LANES;
                        const Floats d = load(rows + (n - top) * SPARSE_BAND + v * LANES);
                        total = fused(d, load(turned + at), total);
                        store(sums + at, fused(d, splat(values[e]), load(sums + at)));
                    }
                    dvalues[part * outputs * count + e] += sum_of(total);
                }
        }
        add_band(sums, band, inputs, dx + t * inputs, inputs);
    });
}
