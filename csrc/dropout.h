// Dropout whose mask is a hash of a row's seed and a column, so that it is the same however rows are batched.
#pragma once

namespace {

inline int32_t seed_of_head(int32_t seed, Size head) { return int32_t(uint32_t(seed) + uint32_t(head + 1) * 0x9e3779b9u); }

// x[0] is in column `first`. y may be x. The result is added to `onto`, if given.
inline void drop_row(const float* x, float* y, Size n, int32_t seed, Size first, double share, const float* onto = nullptr) {
    alignas(64) static const int32_t LANE_NUMBERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Ints key = scramble(splat_int(seed));
    const Floats bound = splat(float(share * (1 << 24))), scale = splat(float(1 / (1 - share)));
    each_vector(n, [&](Size i, Size left) {
        const Ints columns = add32(load_ints(LANE_NUMBERS), splat_int(int32_t(first + i)));
        const Floats drawn = to_floats(shift_right<8>(scramble(xor_bits(key, columns))));
        const Floats kept = zero_below(mul(load(x + i, left), scale), drawn, bound);
        store(y + i, onto ? add(kept, load(onto + i, left)) : kept, left);
    });
}

}  // namespace

EXPORT void KERNEL(dropout)(Size threads, const float* x, const int32_t* seeds, Size rows, Size columns, double share, const float* onto, float* y) {
    parallel_for(threads_for(rows * columns, threads), rows, 1, [=](Size r) {
        drop_row(x + r * columns, y + r * columns, columns, seeds[r], 0, share, onto ? onto + r * columns : nullptr);
    });
}
