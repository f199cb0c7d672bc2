// Muon's five Newton-Schulz steps, on the 16-bit products. The two that give symmetric results compute half of them.
#pragma once

namespace {

// Copies what lies below the diagonal of c[n][n] to above it.
inline void mirror_lower(Size threads, float* c, Size n) {
    parallel_for(threads_for(n * n, threads), n, LANES, [=](Size top) {
        for (Size left = top; left < n; left += LANES)
            if (left > top && left + LANES <= n) transpose_words(c + left * n + top, n, c + top * n + left, n);
            else
                for (Size i = top; i < least(n, top + LANES); i++)
                    for (Size j = left > i ? left : i + 1; j < least(n, left + LANES); j++) c[i * n + j] = c[j * n + i];
    });
}

}  // namespace

// x[rows][columns] * factor goes in, and the result is left in `spare`, which has x's size. Both are overwritten.
// gram and poly are squares of the shorter side; packed holds x or its transpose.
EXPORT void KERNEL(newton_schulz)(Size threads, float* x, Size rows, Size columns, double factor, double a, double b, double c,
                                  float* spare, float* gram, float* poly, int32_t* packed) {
    const bool tall = rows > columns;
    const Size side = least(rows, columns), depth = rows * columns / side;
    scale_row(x, rows * columns, float(factor));
    for (int step = 0; step < 5; step++) {
        KERNEL(pack_i16)(threads, x, columns, !tall, depth, side, packed);
        KERNEL(gemm_i16)(threads, x, columns, tall, packed, side, depth, side, true, nullptr, 0, gram, side);
        mirror_lower(threads, gram, side);
        KERNEL(pack_i16)(threads, gram, side, false, side, side, packed);
        KERNEL(gemm_i16)(threads, gram, side, false, packed, side, side, side, true, nullptr, 0, poly, side);
        parallel_for(threads_for(side * side, threads), side, 1, [=](Size r) {
            float* const row = poly + r * side;
            each_vector(r + 1, [&](Size i, Size left) {
                store(row + i, fused(load(row + i, left), splat(float(c)), mul(load(gram + r * side + i, left), splat(float(b)))), left);
            });
            row[r] += float(a);
        });
        mirror_lower(threads, poly, side);
        KERNEL(pack_i16)(threads, tall ? poly : x, columns, false, side, columns, packed);
        KERNEL(gemm_i16)(threads, tall ? x : poly, side, false, packed, rows, side, columns, false, nullptr, 0, spare, columns);
        float* const result = spare;
        spare = x, x = result;
    }
}
