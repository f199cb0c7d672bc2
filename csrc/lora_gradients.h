// The gradients of a LoRA adapter beside a packed matrix: thin float products that sum over the tokens.
//
// A thread takes a chunk of the wide side's columns, and copies a block of tokens at a time to where the cache's sets do
// not collide. The rank is a multiple of 16.
#pragma once

namespace {

constexpr Size CHUNK_COLUMNS = 3 * PACKED_RUN;  // whole tiles and whole runs
constexpr Size CHUNK_PITCH = CHUNK_COLUMNS + 16;
constexpr Size BLOCK_TOKENS = 24;

// gradient[columns][rank] = wide^T . narrow. copy(t, first, count, to) fetches a token; then(t, tokens, first, count, block) may use a block too.
template <class Copy, class Then>
void sum_over_tokens(Size threads, Size tokens, Size columns, const float* narrow, Size narrow_stride, Size rank, float* gradient, Copy copy, Then then) {
    parallel_for(threads, columns, CHUNK_COLUMNS, [=](Size first) {
        FlushToZero flush;
        alignas(64) float block[BLOCK_TOKENS * CHUNK_PITCH];
        const Size count = least(CHUNK_COLUMNS, columns - first);
        for (Size t = 0; t < tokens; t += BLOCK_TOKENS) {
            const Size depth = least(BLOCK_TOKENS, tokens - t);
            for (Size i = 0; i < depth; i++) copy(t + i, first, count, block + i * CHUNK_PITCH);
            float_product(block, 1, CHUNK_PITCH, narrow + t * narrow_stride, narrow_stride, count, rank, depth, NO_TRIANGLE, t > 0, gradient + first * rank, rank);
            then(t, depth, first, count, block);
        }
    });
}

}  // namespace

EXPORT Size KERNEL(lora_chunks)(Size columns) { return ceil_div(columns, CHUNK_COLUMNS); }

// dup[rows][rank] = dy^T h. And dh = dy up, which lies as h does. dh_parts[chunks][tokens][rank] is scratch.
EXPORT void KERNEL(lora_up_backward)(Size threads, const float* dy, Size stride, Size tokens, Size rows, const float* h, Size h_stride,
                                     const float* up, Size rank, float* dup, float* dh, float* dh_parts) {
    const auto copy = [=](Size t, Size first, Size count, float* to) {
        prefetch(dy + least(t + BLOCK_TOKENS, tokens - 1) * stride + first, count);
        each_vector(count, [&](Size i, Size left) { store(to + i, load(dy + t * stride + first + i, left)); });
    };
    sum_over_tokens(threads, tokens, rows, h, h_stride, rank, dup, copy, [=](Size t, Size depth, Size first, Size count, const float* block) {
        float* const part = dh_parts + (first / CHUNK_COLUMNS * tokens + t) * rank;
        float_product(block, CHUNK_PITCH, 1, up + first * rank, rank, depth, rank, count, NO_TRIANGLE, false, part, rank);
    });
    const Size chunks = ceil_div(rows, CHUNK_COLUMNS);
    parallel_for(threads_for(chunks * tokens * rank, threads), tokens, 1, [=](Size t) {
        for (Size j = 0; j < rank; j += LANES) {
            Floats sum = splat(0);
            for (Size chunk = 0; chunk < chunks; chunk++) sum = add(sum, load(dh_parts + (chunk * tokens + t) * rank + j));
            store(dh + t * h_stride + j, sum);
        }
    });
}

// ddown[rank][columns] = factor dh^T x, from the rounded and rotated x. `work` has [width][rank] floats, and then a row's scratch.
EXPORT void KERNEL(lora_down_backward)(Size threads, const TokenRun* x, const float* scales, Size tokens, Size columns, const float* dh, Size rank,
                                       double factor, float* ddown, float* work) {
    const Size width = padded_width(columns);
    const auto copy = [=](Size t, Size first, Size count, float* to) {
        const TokenRun* const runs = x + (t / TILE_ROWS * width + first) / PACKED_RUN;
        for (Size run = 0; run < count / PACKED_RUN; run++) {
            prefetch_line(runs[run].bytes[t % TILE_ROWS] + BLOCK_TOKENS / TILE_ROWS * width / PACKED_RUN * sizeof(TokenRun));
            UNROLL for (Size i = 0; i < PACKED_RUN; i += LANES)
                store(to + run * PACKED_RUN + i, mul(to_floats(widen_bytes(runs[run].bytes[t % TILE_ROWS] + i)), splat(scales[t])));
        }
    };
    sum_over_tokens(threads, tokens, width, dh, rank, rank, work, copy, [](auto...) {});
    parallel_for(1, rank, 1, [=](Size j) {  // not a plain loop, as RowScratch needs this thread to be number 0
        const RowScratch own(work + width * rank, columns);
        for (Size i = 0; i < width; i++) own.rows[0][i] = float(factor) * work[i * rank + j];
        unrotate_row(own.rows[0], columns, ddown + j * columns, own.rows[1]);
    });
}
