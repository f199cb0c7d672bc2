// Small float32 products, of matrices that are already in the cache.
#pragma once

namespace {

// c[rows <= 6][VECTORS] = (or +=) a . b, where a's entry (r, k) lies at r * row_step + k * depth_step.
template <int VECTORS>
NOINLINE void float_tile(const float* a, Size row_step, Size depth_step, const float* b, Size b_stride, Size rows, Size depth,
                         bool accumulate, float* c, Size c_stride) {
    Floats sums[TILE_ROWS][VECTORS];
    Size offsets[TILE_ROWS];
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
        offsets[r] = least(r, rows - 1) * row_step;
        UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = splat(0);
    }
    for (Size k = 0; k < depth; k++) {
        Floats right[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) right[v] = load(b + k * b_stride + v * LANES);
        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            const Floats left = splat(a[k * depth_step + offsets[r]]);
            UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = fused(left, right[v], sums[r][v]);
        }
    }
    UNROLL for (int r = 0; r < TILE_ROWS; r++)
        if (r < rows) UNROLL for (int v = 0; v < VECTORS; v++) {
            float* to = c + r * c_stride + v * LANES;
            store(to, accumulate ? add(load(to), sums[r][v]) : sums[r][v]);
        }
}

// Queries against keys make a triangle. A product skips what lies outside it: in c, in a, or in a's transpose.
struct Triangle {
    enum { RESULT, LEFT, LEFT_TRANSPOSED } in;
    Size seen;  // keys that the first query may see; each next one sees one more
};

constexpr Triangle NO_TRIANGLE{Triangle::LEFT, Size(1) << 40};

// The same for any number of rows, and columns in whole vectors.
inline void float_product(const float* a, Size row_step, Size depth_step, const float* b, Size b_stride, Size rows, Size columns,
                          Size depth, Triangle triangle, bool accumulate, float* c, Size c_stride) {
    for (Size n = 0; n < columns; n += PANEL) {
        const Size vectors = least(PANEL, columns - n) / LANES;
        const auto tile = vectors == TILE_VECTORS ? float_tile<TILE_VECTORS> : vectors == 1 ? float_tile<1> : vectors == 2 ? float_tile<2> : float_tile<3>;
        for (Size r = 0; r < rows; r += TILE_ROWS) {
            const Size keys = triangle.seen + r + TILE_ROWS - 1;
            if (triangle.in == Triangle::RESULT && n >= keys) continue;
            const Size from = triangle.in == Triangle::LEFT_TRANSPOSED && r >= triangle.seen ? r + 1 - triangle.seen : 0;
            const Size to = triangle.in == Triangle::LEFT ? least(depth, keys) : depth;
            tile(a + r * row_step + from * depth_step, row_step, depth_step, b + from * b_stride + n, b_stride, least(TILE_ROWS, rows - r), to - from, accumulate,
                 c + r * c_stride + n, c_stride);
        }
    }
}

}  // namespace
