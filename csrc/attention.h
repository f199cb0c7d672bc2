// Attention with rotary positions, causal or in both directions, straight from and to the joined Q, K, V rows.
//
// A thread takes one head of one sample, and 48 queries at a time against all the keys that they may
// see. Whole rows of scores are at hand, so the backward pass needs nothing saved but its input.
#pragma once

namespace {

constexpr Size QUERIES = 48;  // whole tiles and whole vectors

// One head of one sample, copied to a thread's scratch with rows padded to whole vectors.
struct Head {
    Size length, size, wide, pitch;  // tokens; values a token; both padded
    const float* rotation;  // [position][cosines, then sines]
    float *q, *k, *v, *k_transposed, *scores, *block;  // what the forward pass needs
    float *dy, *dk, *dv, *v_transposed, *dscores;

    static Size pitch_of(Size length) { return round_up(length, 2 * LANES) + LANES; }  // odd in vectors, to spread over the cache's sets
    static Size floats(Size length, Size size) {
        return round_up(size, LANES) * (8 * pitch_of(length) + QUERIES) + 2 * QUERIES * pitch_of(length);
    }

    Head(Size length, Size longest, Size size, const float* rotation, float* scratch)
        : length(length), size(size), wide(round_up(size, LANES)), pitch(pitch_of(length)), rotation(rotation) {
        scratch += thread_index() * floats(longest, size);
        float** matrices[] = {&q, &k, &v, &k_transposed, &dy, &dk, &dv, &v_transposed};
        for (float** matrix : matrices) *matrix = scratch, scratch += wide * pitch;
        scores = scratch, dscores = scores + QUERIES * pitch, block = dscores + QUERIES * pitch;
    }

    float scale() const { return 1.0f / sqrtf(float(size)); }

    // Turns token t's values by its angles (direction 1) or back (-1), and scales them.
    void rotate(const float* from, float* to, Size t, float direction, float factor) const {
        const Size half = size / 2;
        const float* angles = rotation + t * size;
        each_vector(half, [&](Size i, Size left) {
            const Floats a = load(from + i, left), b = load(from + half + i, left);
            const Floats cosine = mul(load(angles + i, left), splat(factor)), sine = mul(load(angles + half + i, left), splat(direction * factor));
            store(to + i, sub(mul(a, cosine), mul(b, sine)), left);
            store(to + half + i, add(mul(b, cosine), mul(a, sine)), left);
        });
    }

    void copy(const float* from, float* to) const {
        each_vector(size, [&](Size i, Size left) { store(to + i, load(from + i, left), left); });
    }

    void transpose(float* from, float* to) const {
        memset(from + length * wide, 0, (round_up(length, LANES) - length) * wide * sizeof(float));
        for (Size t = 0; t < length; t += LANES)
            for (Size i = 0; i < wide; i += LANES) transpose_words(from + t * wide + i, wide, to + i * pitch + t, pitch);
    }

    void read(const float* q_from, const float* k_from, const float* v_from, Size stride) {
        if (wide != size) memset(q, 0, 5 * wide * pitch * sizeof(float));  // q to dy
        for (Size t = 0; t < length; t++) {
            const Size ahead = least(t + 8, length - 1) * stride;
            prefetch(q_from + ahead, size), prefetch(k_from + ahead, size), prefetch(v_from + ahead, size);
            rotate(q_from + t * stride, q + t * wide, t, 1, scale());
            rotate(k_from + t * stride, k + t * wide, t, 1, 1);
            copy(v_from + t * stride, v + t * wide);
        }
        transpose(k, k_transposed);
    }

    Size seen_by(Size query, bool causal) const { return causal ? query + 1 : length; }

    // Fills scores[query - start][0..keys) with the softmax, which is zero for keys that the query may not see. Returns keys.
    Size weigh(Size start, Size stop, bool causal) {
        const Size keys = seen_by(stop - 1, causal);
        float_product(q + start * wide, wide, 1, k_transposed, pitch, stop - start, round_up(keys, LANES), size, {Triangle::RESULT, seen_by(start, causal)}, false, scores, pitch);
        for (Size t = start; t < stop; t++) {
            float *row = scores + (t - start) * pitch, top;
            const Size seen = seen_by(t, causal);
            const Size whole = round_up(seen, LANES);  // masked stores are slow on AMD
            for (Size i = seen; i < whole; i++) row[i] = -INFINITY;
            scale_row(row, whole, 1.0f / exponentiate(row, whole, top));
            memset(row + whole, 0, (round_up(keys, LANES) - whole) * sizeof(float));
        }
        return keys;
    }
};

}  // namespace

EXPORT Size KERNEL(attention_scratch)(Size length, Size size) { return Head::floats(length, size); }

// qkv[tokens][heads + 2 kv_heads][size] gives y[tokens][heads][size].
// Sample i is the tokens from starts[i] to starts[i + 1], and a token sees only its own sample.
EXPORT void KERNEL(attention)(Size threads, const float* qkv, const int64_t* starts, const float* rotation, Size samples, Size longest,
                              Size heads, Size kv_heads, Size size, Size causal, float* y, float* scratch) {
    const Size stride = (heads + 2 * kv_heads) * size;
#pragma omp parallel for num_threads(int(threads)) schedule(dynamic)
    for (Size job = 0; job < samples * heads; job++) {
        FlushToZero flush;
        const Size first = starts[job / heads], length = starts[job / heads + 1] - first, h = job % heads, shared = h / (heads / kv_heads);
        const float* rows = qkv + first * stride;
        Head head(length, longest, size, rotation, scratch);
        head.read(rows + h * size, rows + (heads + shared) * size, rows + (heads + kv_heads + shared) * size, stride);
        for (Size start = 0; start < length; start += QUERIES) {
            const Size stop = least(length, start + QUERIES), wide = head.wide;
            for (Size t = start; t < stop; t++) prefetch(y + ((first + t) * heads + h) * size, size);
            const Size keys = head.weigh(start, stop, causal);
            float_product(head.scores, head.pitch, 1, head.v, wide, stop - start, wide, keys, {Triangle::LEFT, head.seen_by(start, causal)}, false, head.block, wide);
            for (Size t = start; t < stop; t++) head.copy(head.block + (t - start) * wide, y + ((first + t) * heads + h) * size);
        }
    }
}

// dqkv[tokens][3][heads][size]: heads that share a key and a value each report their own part.
EXPORT void KERNEL(attention_backward)(Size threads, const float* qkv, const int64_t* starts, const float* rotation, const float* dy,
                                       Size samples, Size longest, Size heads, Size kv_heads, Size size, Size causal, float* dqkv, float* scratch) {
    const Size stride = (heads + 2 * kv_heads) * size, third = heads * size;
#pragma omp parallel for num_threads(int(threads)) schedule(dynamic)
    for (Size job = 0; job < samples * heads; job++) {
        FlushToZero flush;
        const Size first = starts[job / heads], length = starts[job / heads + 1] - first, h = job % heads, shared = h / (heads / kv_heads);
        const float* rows = qkv + first * stride;
        float* out = dqkv + first * 3 * third + h * size;
        Head head(length, longest, size, rotation, scratch);
        const Size wide = head.wide, pitch = head.pitch;
        head.read(rows + h * size, rows + (heads + shared) * size, rows + (heads + kv_heads + shared) * size, stride);
        head.transpose(head.v, head.v_transposed);
        for (Size t = 0; t < length; t++) head.copy(dy + (first + t) * third + h * size, head.dy + t * wide);
        memset(head.dk, 0, 2 * wide * pitch * sizeof(float));  // dk and dv
        for (Size start = 0; start < length; start += QUERIES) {
            const Size stop = least(length, start + QUERIES), count = stop - start;
            for (Size t = start; t < stop; t++)
                for (Size part = 0; part < 3; part++) prefetch(out + (t * 3 + part) * third, size);
            const Size keys = head.weigh(start, stop, causal), fewest = head.seen_by(start, causal);
            float *weights = head.scores, *dscores = head.dscores;
            float_product(head.dy + start * wide, wide, 1, head.v_transposed, pitch, count, round_up(keys, LANES), size, {Triangle::RESULT, fewest}, false, dscores, pitch);
            for (Size r = 0; r < count; r++) {
                float *p = weights + r * pitch, *d = dscores + r * pitch;
                const Size seen = head.seen_by(start + r, causal);
                memset(d + seen, 0, (round_up(keys, LANES) - seen) * sizeof(float));
                const Floats mean = splat(dot(p, d, round_up(seen, LANES)));
                for (Size i = 0; i < seen; i += LANES) store(d + i, mul(load(p + i), sub(load(d + i), mean)));
            }
            float_product(weights, 1, pitch, head.dy + start * wide, wide, keys, wide, count, {Triangle::LEFT_TRANSPOSED, fewest}, true, head.dv, wide);
            float_product(dscores, 1, pitch, head.q + start * wide, wide, keys, wide, count, {Triangle::LEFT_TRANSPOSED, fewest}, true, head.dk, wide);
            float_product(dscores, pitch, 1, head.k, wide, count, wide, keys, {Triangle::LEFT, fewest}, false, head.block, wide);
            for (Size t = start; t < stop; t++) head.rotate(head.block + (t - start) * wide, out + t * 3 * third, t, -1, head.scale());
        }
        for (Size t = 0; t < length; t++) {
            head.rotate(head.dk + t * wide, out + (t * 3 + 1) * third, t, -1, 1);
            head.copy(head.dv + t * wide, out + (t * 3 + 2) * third);
        }
    }
}
