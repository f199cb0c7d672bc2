// Attention for generating many sequences at once, each token against the cache of its own sequence.
//
// The cache is [keys, values][kv_heads][rows][size]. Its first `shared` rows are those of a prefix that all sequences have.
// Any later position p of token t's sequence is in row offsets[t] + p. No token's result depends on the others.
#pragma once

// qkv[tokens][heads + 2 kv_heads][size] gives y[tokens][heads][size]. Each thread has `longest` + size floats of scratch.
EXPORT void KERNEL(cached_attention)(Size threads, const float* qkv, const int64_t* positions, const int64_t* offsets, const float* rotation, Size tokens,
                                     Size heads, Size kv_heads, Size size, Size window, Size shared, Size rows, Size longest, float* cache, float* y, float* scratch) {
    const Size stride = (heads + 2 * kv_heads) * size;
    const auto key = [=](Size head, Size t, Size position) { return cache + (head * rows + position + (position < shared ? 0 : offsets[t])) * size; };
    const Size to_value = kv_heads * rows * size;
    parallel_for(threads_for(tokens * kv_heads * size, threads), tokens * kv_heads, 1, [=](Size job) {
        FlushToZero flush;
        const Size t = job / kv_heads, head = job % kv_heads;
        const float* const from = qkv + t * stride + (heads + head) * size;
        float* const to = key(head, t, positions[t]);
        turn(from, to, rotation + positions[t] * size, size, 1, 1);
        memcpy(to + to_value, from + kv_heads * size, size * sizeof(float));
    });
    parallel_for(threads, tokens * heads, 1, [=](Size job) {
        FlushToZero flush;
        float *const q = scratch + thread_index() * (longest + size), *const scores = q + size;
        const Size t = job / heads, head = job % heads / (heads / kv_heads);
        const Size first = window && positions[t] >= window ? positions[t] + 1 - window : 0, seen = positions[t] + 1 - first;
        turn(qkv + t * stride + job % heads * size, q, rotation + positions[t] * size, size, 1, 1.0f / sqrtf(float(size)));
        for (Size p = 0; p < seen; p++) scores[p] = dot(q, key(head, t, first + p), size);
        float top;
        scale_row(scores, seen, 1.0f / exponentiate(scores, seen, top));
        constexpr int AT_ONCE = 8;  // vectors of the result, which stay in registers
        for (Size i = 0; i < size; i += AT_ONCE * LANES) {
            Floats sums[AT_ONCE];
            UNROLL for (int v = 0; v < AT_ONCE; v++) sums[v] = splat(0);
            for (Size p = 0; p < seen; p++) {
                const float* const value = key(head, t, first + p) + to_value + i;
                UNROLL for (int v = 0; v < AT_ONCE; v++)
                    if (i + v * LANES < size) sums[v] = fused(splat(scores[p]), load(value + v * LANES, size - i - v * LANES), sums[v]);
            }
            UNROLL for (int v = 0; v < AT_ONCE; v++)
                if (i + v * LANES < size) store(y + job * size + i + v * LANES, sums[v], size - i - v * LANES);
        }
    });
}
