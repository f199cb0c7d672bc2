// Attention with rotary positions, causal or in both directions, straight from and to the joined Q, K, V rows.
//
// A thread takes one head of one sample, and 48 queries at a time against all the keys that they may
// see. Whole rows of scores are at hand, so the backward pass needs nothing saved but its input.
//
// A sample whose positions start past 0 takes its first tokens from the sample before. Such samples form a
// chain, which one thread goes through in order. Its keys and values lie by position, so each sample
// overwrites those from its own first position on and finds the shared ones in place.
#pragma once

namespace {

constexpr Size QUERIES = 48;  // whole tiles and whole vectors

struct Rotation {
    const float* table;  // [position][cosines, then sines]
    Size width;          // so many of a head's first values turn
};

// Turns a head's values by a position's angles (direction 1) or back (-1), and scales them.
inline void turn(const float* from, float* to, Rotation rotation, Size position, Size size, float direction, float factor) {
    const Size half = rotation.width / 2;
    const float* const angles = rotation.table + position * rotation.width;
    each_vector(size - 2 * half, [&](Size i, Size left) { store(to + 2 * half + i, mul(load(from + 2 * half + i, left), splat(factor)), left); });
    each_vector(half, [&](Size i, Size left) {
        const Floats a = load(from + i, left), b = load(from + half + i, left);
        const Floats cosine = mul(load(angles + i, left), splat(factor)), sine = mul(load(angles + half + i, left), splat(direction * factor));
        store(to + i, sub(mul(a, cosine), mul(b, sine)), left);
        store(to + half + i, add(mul(b, cosine), mul(a, sine)), left);
    });
}

// The tokens of sample i are those from starts[i] to starts[i + 1]; chain c has the samples from chains[c] to chains[c + 1].
struct Samples {
    const int64_t *positions, *starts, *chains;

    Size first_position(Size i) const { return positions[starts[i]]; }
    Size length(Size i) const { return first_position(i) + starts[i + 1] - starts[i]; }  // with the shared tokens
    Size origin(Size i) const { return starts[i] - first_position(i); }  // plus a position, gives that token's index

    Size longest(Size chain) const {
        Size found = 0;
        for (Size i = chains[chain]; i < chains[chain + 1]; i++) found = length(i) > found ? length(i) : found;
        return found;
    }
};

struct Sight {
    bool causal;
    Size window;  // a query sees only keys that are fewer positions away; 0 for all
};

struct Keys {
    Size first, count;
    bool causal;

    Size seen_by(Size query) const { return causal ? query + 1 - first : count; }  // counting from `first`
};

// One head of one chain, copied to a thread's scratch with rows padded to whole vectors.
struct Head {
    Size length, size, wide, pitch;  // tokens; values a token; both padded
    Rotation rotation;
    float *q, *k, *v, *k_transposed, *scores, *block;  // what the forward pass needs
    float *dy, *dk, *dv, *v_transposed, *dscores;

    static Size pitch_of(Size length) { return round_up(length, 2 * LANES) + LANES; }  // odd in vectors, to spread over the cache's sets
    static Size floats(Size length, Size size) {
        return round_up(size, LANES) * (8 * pitch_of(length) + QUERIES) + 2 * QUERIES * pitch_of(length);
    }

    Head(Size length, Size longest, Size size, Rotation rotation, float* scratch)
        : length(length), size(size), wide(round_up(size, LANES)), pitch(pitch_of(length)), rotation(rotation) {
        scratch += thread_index() * floats(longest, size);
        float** matrices[] = {&q, &k, &v, &k_transposed, &dy, &dk, &dv, &v_transposed};
        for (float** matrix : matrices) *matrix = scratch, scratch += wide * pitch;
        scores = scratch, dscores = scores + QUERIES * pitch, block = dscores + QUERIES * pitch;
        if (wide != size) memset(q, 0, 5 * wide * pitch * sizeof(float));  // q to dy
    }

    float scale() const { return 1.0f / sqrtf(float(size)); }

    void rotate(const float* from, float* to, Size t, float direction, float factor) const { turn(from, to, rotation, t, size, direction, factor); }

    void copy(const float* from, float* to) const {
        each_vector(size, [&](Size i, Size left) { store(to + i, load(from + i, left), left); });
    }

    void transpose(float* from, float* to, Size first) const {
        memset(from + length * wide, 0, (round_up(length, LANES) - length) * wide * sizeof(float));
        for (Size t = first / LANES * LANES; t < length; t += LANES)
            for (Size i = 0; i < wide; i += LANES) transpose_words(from + t * wide + i, wide, to + i * pitch + t, pitch);
    }

    // Takes the tokens from position `first` to `stop` from rows `stride` apart. Position 0 would have its query at `offset`.
    void read(const float* qkv, Size offset, Size k_offset, Size v_offset, Size stride, Size first, Size stop) {
        length = stop;
        for (Size t = first; t < length; t++) {
            const float *row = qkv + (offset + t * stride), *ahead = qkv + (offset + least(t + 8, length - 1) * stride);
            prefetch(ahead, size), prefetch(ahead + k_offset, size), prefetch(ahead + v_offset, size);
            rotate(row, q + t * wide, t, 1, scale());
            rotate(row + k_offset, k + t * wide, t, 1, 1);
            copy(row + v_offset, v + t * wide);
        }
        transpose(k, k_transposed, first);
    }

    // The keys that the queries from `start` to `stop` may see, between them.
    Keys keys_of(Size start, Size stop, Sight sight) const {
        const Size first = sight.window && start >= sight.window ? (start + 1 - sight.window) / LANES * LANES : 0;
        const Size end = sight.causal ? stop : sight.window ? least(length, stop - 1 + sight.window) : length;
        return {first, end - first, sight.causal};
    }

    // Fills scores[query - start][key - keys.first] with the softmax, which is zero for keys that the query may not see.
    void weigh(Size start, Size stop, Keys keys, Size window) {
        const Size columns = round_up(keys.count, LANES);
        float_product(q + start * wide, wide, 1, k_transposed + keys.first, pitch, stop - start, columns, size, {Triangle::RESULT, keys.seen_by(start)}, false, scores, pitch);
        for (Size t = start; t < stop; t++) {
            float *row = scores + (t - start) * pitch, top;
            const Size seen = window ? least(keys.seen_by(t), t + window - keys.first) : keys.seen_by(t);
            const Size whole = round_up(seen, LANES);  // masked stores are slow on AMD
            for (Size i = 0; window && i <= t - window - keys.first; i++) row[i] = -INFINITY;
            for (Size i = seen; i < whole; i++) row[i] = -INFINITY;
            scale_row(row, whole, 1.0f / exponentiate(row, whole, top));
            memset(row + whole, 0, (columns - whole) * sizeof(float));
        }
    }
};

// Hands over the gradients of the keys and values that sample i sees from position `from` on, and clears them.
void retire_keys(Head& head, const Samples& samples, Size i, Size from, float* dk_out, Size third) {
    for (Size stop = samples.length(i); stop > from; i--) {
        const Size start = samples.first_position(i) > from ? samples.first_position(i) : from;
        for (Size t = start; t < stop; t++) {
            float* out = dk_out + (samples.origin(i) + t) * 3 * third;
            head.rotate(head.dk + t * head.wide, out, t, -1, 1);
            head.copy(head.dv + t * head.wide, out + third);
        }
        stop = least(stop, start);
    }
    const Size bytes = (head.length - from) * head.wide * sizeof(float);
    if (from) memset(head.dk + from * head.wide, 0, bytes), memset(head.dv + from * head.wide, 0, bytes);
}

}  // namespace

EXPORT Size KERNEL(attention_scratch)(Size length, Size size) { return Head::floats(length, size); }

// qkv[tokens][heads + 2 kv_heads][size] gives y[tokens][heads][size]. With `seeds`, one for each token, some weights are dropped.
EXPORT void KERNEL(attention)(Size threads, const float* qkv, const int64_t* positions, const int64_t* starts, const int64_t* chains, const float* rotation,
                              Size turned, Size chain_count, Size longest, Size heads, Size kv_heads, Size size, Size causal, Size window, const int32_t* seeds,
                              double dropout, float* y, float* scratch) {
    const Size stride = (heads + 2 * kv_heads) * size;
    const Samples samples{positions, starts, chains};
    parallel_for(threads, chain_count * heads, 1, [=](Size job) {
        FlushToZero flush;
        const Size chain = job / heads, h = job % heads, k_offset = (heads + h / (heads / kv_heads) - h) * size;
        Head head(samples.longest(chain), longest, size, {rotation, turned}, scratch);
        for (Size i = chains[chain]; i < chains[chain + 1]; i++) {
            const Size origin = samples.origin(i), first = samples.first_position(i), length = samples.length(i);
            head.read(qkv, origin * stride + h * size, k_offset, k_offset + kv_heads * size, stride, first, length);
            for (Size start = first; start < length; start += QUERIES) {
                const Size stop = least(length, start + QUERIES), wide = head.wide;
                for (Size t = start; t < stop; t++) prefetch(y + ((origin + t) * heads + h) * size, size);
                const Keys keys = head.keys_of(start, stop, {bool(causal), window});
                head.weigh(start, stop, keys, window);
                for (Size t = start; seeds && t < stop; t++) {
                    float* const row = head.scores + (t - start) * head.pitch;
                    drop_row(row, row, keys.count, seed_of_head(seeds[origin + t], h), keys.first, dropout);
                }
                float_product(head.scores, head.pitch, 1, head.v + keys.first * wide, wide, stop - start, wide, keys.count, {Triangle::LEFT, keys.seen_by(start)}, false,
                              head.block, wide);
                for (Size t = start; t < stop; t++) head.copy(head.block + (t - start) * wide, y + ((origin + t) * heads + h) * size);
            }
        }
    });
}

// dqkv[tokens][3][heads][size]: heads that share a key and a value each report their own part.
EXPORT void KERNEL(attention_backward)(Size threads, const float* qkv, const int64_t* positions, const int64_t* starts, const int64_t* chains, const float* rotation,
                                       Size turned, const float* dy, Size chain_count, Size longest, Size heads, Size kv_heads, Size size, Size causal, Size window,
                                       const int32_t* seeds, double dropout, float* dqkv, float* scratch) {
    const Size stride = (heads + 2 * kv_heads) * size, third = heads * size;
    const Samples samples{positions, starts, chains};
    parallel_for(threads, chain_count * heads, 1, [=](Size job) {
        FlushToZero flush;
        const Size chain = job / heads, h = job % heads, k_offset = (heads + h / (heads / kv_heads) - h) * size;
        Head head(samples.longest(chain), longest, size, {rotation, turned}, scratch);
        const Size wide = head.wide, pitch = head.pitch;
        float* out = dqkv + h * size;
        memset(head.dk, 0, 2 * wide * pitch * sizeof(float));  // dk and dv
        for (Size i = chains[chain]; i < chains[chain + 1]; i++) {
            const Size origin = samples.origin(i), first = samples.first_position(i), length = samples.length(i);
            head.read(qkv, origin * stride + h * size, k_offset, k_offset + kv_heads * size, stride, first, length);
            head.transpose(head.v, head.v_transposed, first);
            for (Size t = first; t < length; t++) head.copy(dy + (origin + t) * third + h * size, head.dy + t * wide);
            for (Size start = first; start < length; start += QUERIES) {
                const Size stop = least(length, start + QUERIES), count = stop - start;
                for (Size t = start; t < stop; t++)
                    for (Size part = 0; part < 3; part++) prefetch(out + ((origin + t) * 3 + part) * third, size);
                const Keys keys = head.keys_of(start, stop, {bool(causal), window});
                const Size fewest = keys.seen_by(start), columns = round_up(keys.count, LANES), at = keys.first * wide;
                head.weigh(start, stop, keys, window);
                float *weights = head.scores, *dscores = head.dscores;
                float_product(head.dy + start * wide, wide, 1, head.v_transposed + keys.first, pitch, count, columns, size, {Triangle::RESULT, fewest}, false, dscores, pitch);
                for (Size r = 0; r < count; r++) {
                    float *p = weights + r * pitch, *d = dscores + r * pitch;
                    const Size seen = keys.seen_by(start + r);
                    const int32_t seed = seeds ? seed_of_head(seeds[origin + start + r], h) : 0;
                    memset(d + seen, 0, (columns - seen) * sizeof(float));
                    if (seeds) drop_row(d, d, seen, seed, keys.first, dropout);
                    const Floats mean = splat(dot(p, d, round_up(seen, LANES)));
                    for (Size j = 0; j < seen; j += LANES) store(d + j, mul(load(p + j), sub(load(d + j), mean)));
                    if (seeds) drop_row(p, p, seen, seed, keys.first, dropout);
                }
                float_product(weights, 1, pitch, head.dy + start * wide, wide, keys.count, wide, count, {Triangle::LEFT_TRANSPOSED, fewest}, true, head.dv + at, wide);
                float_product(dscores, 1, pitch, head.q + start * wide, wide, keys.count, wide, count, {Triangle::LEFT_TRANSPOSED, fewest}, true, head.dk + at, wide);
                float_product(dscores, pitch, 1, head.k + at, wide, count, wide, keys.count, {Triangle::LEFT, fewest}, false, head.block, wide);
                for (Size t = start; t < stop; t++) head.rotate(head.block + (t - start) * wide, out + (origin + t) * 3 * third, t, -1, head.scale());
            }
            retire_keys(head, samples, i, i + 1 < chains[chain + 1] ? samples.first_position(i + 1) : 0, out + third, third);
        }
    });
}
