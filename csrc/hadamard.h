// The orthonormal Walsh-Hadamard transform, in blocks of a power of two, and the rounding that follows it.
#pragma once

namespace {

struct Hadamard {
    Size block;
    float signs[LANES][LANES];  // the matrix of one vector: it does all the butterflies that lie within one

    explicit Hadamard(Size block) : block(block) {
        for (int i = 0; i < LANES; i++)
            for (int j = 0; j < LANES; j++) {
                int odd = 0;
                for (Size bits = i & j & (block - 1); bits; bits >>= 1) odd ^= bits & 1;
                signs[i][j] = i / block != j / block ? 0.0f : (odd ? -1.0f : 1.0f) / sqrtf(float(block));
            }
    }

    // `to` may be `from`.
    void apply(const float* from, Size n, float* to) const {
        each_vector(n, [&](Size at, Size left) {
            Floats sum = splat(0);
            for (Size i = 0; i < least(LANES, left); i++) sum = fused(splat(from[at + i]), load(signs[i]), sum);
            store(to + at, sum, left);
        });
        for (Size half = LANES; half < block; half *= 2)
            for (Size start = 0; start < n; start += 2 * half)
                for (Size i = start; i < start + half; i += LANES) {
                    const Floats a = load(to + i), b = load(to + i + half);
                    store(to + i, add(a, b)), store(to + i + half, sub(a, b));
                }
    }
};

// To the integers from -8 to 7, in steps of the mean magnitude over sqrt(7). Returns that step.
inline float round_to_nibbles(const float* x, Size n, double floor, int8_t* q) {
    Floats total = splat(0);
    each_vector(n, [&](Size i, Size left) { total = add(total, from_bits(magnitude(load(x + i, left)))); });
    const float mean = sum_of(total) / float(n), factor = sqrtf(7.0f) / (mean < float(floor) ? float(floor) : mean);
    each_vector(n, [&](Size i, Size left) {
        store_bytes(q + i, to_ints(smaller(larger(mul(load(x + i, left), splat(factor)), splat(-8)), splat(7))), left);
    });
    memset(q + n, 0, round_up(n, 4) - n);
    return 1.0f / factor;
}

}  // namespace

EXPORT void KERNEL(hadamard)(Size threads, float* x, Size rows, Size columns, Size block) {
    const Hadamard transform(block);
    parallel_for(threads_for(rows * columns, threads), rows, 1, [=](Size r) { transform.apply(x + r * columns, columns, x + r * columns); });
}

// Each row is transformed into its thread's row of `scratch`, and rounded from there to 8 or 4 bits. A block of 1 only rounds.
EXPORT void KERNEL(hadamard_quantize)(Size threads, const float* x, Size rows, Size columns, Size block, Size bits, double floor,
                                      int8_t* q, float* scales, float* scratch) {
    const Hadamard transform(block);
    parallel_for(threads_for(rows * columns, threads), rows, 1, [=](Size r) {
        float* const own = scratch + thread_index() * columns;
        if (block > 1) transform.apply(x + r * columns, columns, own);
        const float* const row = block > 1 ? own : x + r * columns;
        int8_t* const out = q + r * round_up(columns, 4);
        scales[r] = bits == 4 ? round_to_nibbles(row, columns, floor, out)
                              : round_to_bytes([&](Size i, Size left) { return load(row + i, left); }, columns, floor, out);
    });
}
