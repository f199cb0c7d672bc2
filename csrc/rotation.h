// The rotation of a packed matrix's inputs, which spreads an outlier over 64 places (QuaRot, Ashkboos et al. 2024).
//
// A row, padded with zeros to a multiple of 64, is read as 64 lines of equal length. The lines are given signs and mixed
// by the orthonormal Hadamard matrix. So each butterfly is between whole vectors, and the 64 places lie all over the row.
#pragma once

namespace {

constexpr Size LINES = 64;

inline Size padded_width(Size columns) { return round_up(columns, LINES); }

// A bent function, whose transform is flat: it spreads a row's mean too. The 1/8 makes the matrix orthonormal.
inline float line_factor(int high, int low) { return 0x96 >> (high & low) & 1 ? -0.125f : 0.125f; }

inline void butterflies(Floats (&x)[8]) {
    UNROLL for (int half = 1; half < 8; half *= 2)
        UNROLL for (int i = 0; i < 8; i++)
            if (!(i & half)) {
                const Floats difference = sub(x[i], x[i + half]);
                x[i] = add(x[i], x[i + half]);
                x[i + half] = difference;
            }
}

// Mixes each eight neighbouring lines, with their factors before (or after) that. `to` is not `from`.
template <bool FACTORS_FIRST> inline void mix_neighbours(const float* from, Size length, float* to) {
    for (int high = 0; high < 8; high++, from += 8 * length, to += 8 * length) {
        const auto mix = [&](Size at, Size left) {
            Floats x[8];
            UNROLL for (int low = 0; low < 8; low++) x[low] = load(from + low * length + at, left);
            if (!FACTORS_FIRST) butterflies(x);
            UNROLL for (int low = 0; low < 8; low++) x[low] = mul(x[low], splat(line_factor(high, low)));
            if (FACTORS_FIRST) butterflies(x);
            UNROLL for (int low = 0; low < 8; low++) store(to + low * length + at, x[low], left);
        };
        if (length < LANES) mix(0, length);
        else  // the last vector overlaps the one before it, as masked stores are slow on AMD
            for (Size at = 0; at < length; at += LANES) mix(least(at, length - LANES), LANES);
    }
}

// Mixes the eight groups of eight lines. `to` may be `from`.
inline void mix_groups(const float* from, Size length, float* to) {
    each_vector(8 * length, [&](Size at, Size left) {
        Floats x[8];
        UNROLL for (int high = 0; high < 8; high++) x[high] = load(from + high * 8 * length + at, left);
        butterflies(x);
        UNROLL for (int high = 0; high < 8; high++) store(to + high * 8 * length + at, x[high], left);
    });
}

// `to` and `spare` have the padded width. `from` may be `spare`.
inline void rotate_row(const float* from, Size columns, float* to, float* spare) {
    const Size width = padded_width(columns);
    if (width != columns) {
        memmove(spare, from, columns * sizeof(float));
        memset(spare + columns, 0, (width - columns) * sizeof(float));
        from = spare;
    }
    mix_neighbours<true>(from, width / LINES, to);
    mix_groups(to, width / LINES, to);
}

// `from` has the padded width, and is overwritten.
inline void unrotate_row(float* from, Size columns, float* to, float* spare) {
    const Size width = padded_width(columns);
    mix_groups(from, width / LINES, spare);
    mix_neighbours<false>(spare, width / LINES, width == columns ? to : from);
    if (width != columns) memcpy(to, from, columns * sizeof(float));
}

// A thread's four rows of floats. Each has room for one vector more, which may be read.
struct RowScratch {
    float* rows[4];

    static Size floats(Size columns) { return 4 * (padded_width(columns) + 16); }

    RowScratch(float* scratch, Size columns) {
        for (int i = 0; i < 4; i++) rows[i] = scratch + (4 * thread_index() + i) * (floats(columns) / 4);
    }
};

}  // namespace

EXPORT Size KERNEL(row_scratch)(Size columns) { return RowScratch::floats(columns); }

EXPORT void KERNEL(rotate_rows)(Size threads, const float* x, Size rows, Size columns, float* rotated, float* scratch) {
    const Size width = padded_width(columns);
    parallel_for(threads_for(rows * columns, threads), rows, 1, [=](Size r) { rotate_row(x + r * columns, columns, rotated + r * width, RowScratch(scratch, columns).rows[0]); });
}

// `rotated` is overwritten. Without padding, `x` may be `rotated`.
EXPORT void KERNEL(unrotate_rows)(Size threads, float* rotated, Size rows, Size columns, float* x, float* scratch) {
    const Size width = padded_width(columns);
    parallel_for(threads_for(rows * columns, threads), rows, 1, [=](Size r) { unrotate_row(rotated + r * width, columns, x + r * columns, RowScratch(scratch, columns).rows[0]); });
}
