// Products that read a frozen matrix a row at a time, as it is stored: for few tokens, or for few of its rows.
#pragma once

namespace {

constexpr Size PACKED_TYPE = -1;  // beside ggml's types

// The row as floats. A packed one stays rotated.
inline void read_row(Size type, const int8_t* rows, Size r, Size columns, float* to) {
    if (type != PACKED_TYPE) return ggml::dequantize_row(type, rows + r * ggml::row_bytes(type, columns), columns, to);
    const PackedRows w{rows, columns};
    const Floats scale = splat(w.trailer(r).scale);
    for (Size i = 0; i < columns; i += LANES) store(to + i, mul(to_floats(widen_bytes(w.row(r) + i)), scale));
}

// With four sums, as one would wait on the adder.
inline float long_dot(const float* a, const float* b, Size n) {
    Floats sums[4] = {splat(0), splat(0), splat(0), splat(0)};
    Size i = 0;
    for (; i + 4 * LANES <= n; i += 4 * LANES)
        UNROLL for (int v = 0; v < 4; v++) sums[v] = fused(load(a + i + v * LANES), load(b + i + v * LANES), sums[v]);
    return sum_of(add(add(sums[0], sums[1]), add(sums[2], sums[3]))) + dot(a + i, b + i, n - i);
}

}  // namespace

// y[tokens][count] = x W^T.
EXPORT void KERNEL(frozen_matvec)(Size threads, const float* x, Size tokens, Size type, const int8_t* rows, Size count, Size columns, float* y,
                                  Size stride, float* scratch) {
    const ggml::Format format = ggml::format_of(type);
    const Size blocks = columns / format.block_weights;
    constexpr Size ROWS = 16;  // in one job
    parallel_for(threads, count, ROWS, [=](Size first) {
        float* const row = RowScratch(scratch, columns).rows[0];
        for (Size r = first; r < least(count, first + ROWS); r++) {
            const ggml::Byte* const stored = reinterpret_cast<const ggml::Byte*>(rows) + r * blocks * format.block_bytes;
            if (tokens == 1) {
                y[r] = format.dot(stored, blocks, x);
                continue;
            }
            format.dequantize(stored, blocks, row);
            for (Size t = 0; t < tokens; t++) y[t * stride + r] = long_dot(x + t * columns, row, columns);
        }
    });
}

// dx[tokens][columns] += g W, for the gradient g of a softmax's logits, of which nearly all is tiny.
//
// Entries of at least `threshold` in size count as they are. The others are added up in order, and each time that their sum
// passes another `threshold`, the row at hand stands in for that much. So their mass is kept, and drawn without bias.
EXPORT void KERNEL(sparse_backward)(Size threads, const float* g, Size stride, Size tokens, Size type, const int8_t* rows, Size count, Size columns,
                                    double threshold, float* dx, float* scratch) {
    constexpr Size BLOCK = 64;
    const float step = float(threshold);
    parallel_for(threads, tokens, 1, [=](Size t) {
        float *const row = RowScratch(scratch, columns).rows[0], *const sum = dx + t * columns;
        const float* const own = g + t * stride;
        const auto take = [&](Size r, float weight) {
            read_row(type, rows, r, columns, row);
            each_vector(columns, [&](Size i, Size left) { store(sum + i, fused(load(row + i, left), splat(weight), load(sum + i, left)), left); });
        };
        float carried = step / 2;
        for (Size first = 0; first < count; first += BLOCK) {
            const Size length = least(BLOCK, count - first);
            Floats mass = splat(0);
            Ints signs = splat_int(0);
            each_vector(length, [&](Size i, Size left) {
                mass = add(mass, load(own + first + i, left));
                signs = or_bits(signs, bits_of(load(own + first + i, left)));
            });
            if (const float total = carried + sum_of(mass); total < step && !sum_of(shift_right<31>(signs))) {
                carried = total;
                continue;
            }
            for (Size r = first; r < first + length; r++)
                if (!(own[r] >= 0 && own[r] < step)) take(r, own[r]);  // the target's entry is negative
                else if ((carried += own[r]) >= step) {
                    take(r, step);
                    carried -= step;
                }
        }
    });
}
