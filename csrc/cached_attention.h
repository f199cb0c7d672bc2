// Attention for generating many sequences at once, over a paged KV cache (Kwon et al. 2023).
//
// The cache is [pages][kv_heads][keys, values][PAGE x size]. A page's keys are [size][PAGE], and its values [PAGE][size].
// Sequences that begin alike have the same pages in their rows of the table. Neighbouring tokens that read the same page
// go through it together. Every sum runs in the order of its terms, so no token's result depends on the others.
#pragma once

namespace {

constexpr Size PAGE = 16;  // tokens; a row of a page's keys is one cache line

// c[ROWS][VECTORS] goes on adding a . b, from zero if it `is_first`. It asks for as many bytes from `ahead` on as it reads of b.
template <int ROWS, int VECTORS>
NOINLINE void page_tile(const float* a, Size a_stride, const float* b, Size b_stride, Size depth, bool is_first, float* c, Size c_stride, const float* ahead) {
    Floats sums[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = is_first ? splat(0) : load(c + r * c_stride + v * LANES);
    for (Size k = 0; k < depth; k++) {
        prefetch(ahead + k * VECTORS * LANES, VECTORS * LANES);
        Floats right[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) right[v] = load(b + k * b_stride + v * LANES);
        UNROLL for (int r = 0; r < ROWS; r++) {
            const Floats left = splat(a[r * a_stride + k]);
            UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = fused(left, right[v], sums[r][v]);
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < VECTORS; v++) store(c + r * c_stride + v * LANES, sums[r][v]);
}

template <int VECTORS>
inline void page_product(const float* a, Size a_stride, Size rows, const float* b, Size b_stride, Size depth, bool is_first, float* c, Size c_stride, const float* ahead) {
    static constexpr decltype(&page_tile<1, VECTORS>) TILES[TILE_ROWS] = {page_tile<1, VECTORS>, page_tile<2, VECTORS>, page_tile<3, VECTORS>,
                                                                          page_tile<4, VECTORS>, page_tile<5, VECTORS>, page_tile<6, VECTORS>};
    for (Size r = 0; r < rows; r += TILE_ROWS)
        TILES[least(TILE_ROWS, rows - r) - 1](a + r * a_stride, a_stride, b, b_stride, depth, is_first, c + r * c_stride, c_stride, ahead);
}

// Neighbouring tokens that see the same positions of the same page.
struct PageVisit {
    Size column;        // of the table
    Size token, count;  // no tokens once there is no visit left
    Size page, from, to;
};

struct PageReaders {
    const int64_t *positions, *slots;
    const int32_t* table;
    Size tokens, columns, window;

    Size first_seen(Size t) const { return window && positions[t] >= window ? positions[t] + 1 - window : 0; }

    PageVisit of_token(Size column, Size t) const {
        const Size from = first_seen(t) > column * PAGE ? first_seen(t) : column * PAGE;
        return {column, t, 1, table[slots[t] * columns + column], from, least(positions[t] + 1, (column + 1) * PAGE)};
    }

    PageVisit after(PageVisit last, Size stop) const {
        for (Size column = last.column, t = last.token + last.count; column < stop; column++, t = 0)
            for (; t < tokens; t++) {
                PageVisit visit = of_token(column, t);
                if (visit.from >= visit.to) continue;
                for (; t + visit.count < tokens; visit.count++) {
                    const PageVisit next = of_token(column, t + visit.count);
                    if (next.page != visit.page || next.from != visit.from || next.to != visit.to) break;
                }
                return visit;
            }
        return {stop, 0, 0, last.page, 0, 0};
    }

    // Calls body(visit, the next visit's page), in the order of the positions.
    template <class Body> void each_visit(Body body) const {
        Size start = columns, stop = 0;
        for (Size t = 0; t < tokens; t++) {
            start = least(start, first_seen(t) / PAGE);
            stop = positions[t] / PAGE < stop ? stop : positions[t] / PAGE + 1;
        }
        for (PageVisit visit = after({start, 0, 0, 0, 0, 0}, stop), next; visit.count; visit = next) {
            next = after(visit, stop);
            body(visit, next.page);
        }
    }
};

inline Size tokens_in_job(Size tokens, Size group) { return least(tokens, ceil_div(QUERIES, group)); }
inline Size score_pitch(Size columns) { return (columns | 1) * PAGE; }  // odd in cache lines, to spread over the cache's sets

}  // namespace

// A thread's floats, for so many query heads to a key.
EXPORT Size KERNEL(cached_attention_scratch)(Size tokens, Size group, Size size, Size columns) {
    return round_up(tokens_in_job(tokens, group) * group * (score_pitch(columns) + 2 * size + 1), PAGE);
}

// qkv[tokens][heads + 2 kv_heads][size] gives y[tokens][heads][size]. Position p of token t is in page table[slots[t]][p / PAGE].
EXPORT void KERNEL(cached_attention)(Size threads, const float* qkv, const int64_t* positions, const int64_t* slots, const int32_t* table, const float* rotation,
                                     Size turned, Size tokens, Size heads, Size kv_heads, Size size, Size window, Size columns, float* cache, float* y, float* scratch) {
    const Size stride = (heads + 2 * kv_heads) * size, group = heads / kv_heads, to_values = PAGE * size;
    const Size scratch_floats = KERNEL(cached_attention_scratch)(tokens, group, size, columns);
    const auto keys_in = [=](Size page, Size head) { return cache + (page * kv_heads + head) * 2 * to_values; };
    parallel_for(threads_for(4 * tokens * kv_heads * size, threads), kv_heads, 1, [=](Size head) {
        FlushToZero flush;
        float* const key = scratch + thread_index() * scratch_floats;
        for (Size t = 0; t < tokens; t++) {
            const float* const from = qkv + t * stride + (heads + head) * size;
            const Size place = positions[t] % PAGE;
            float* const keys = keys_in(table[slots[t] * columns + positions[t] / PAGE], head);
            if (place == 0) memset(keys, 0, to_values * sizeof(float));  // whole rows are multiplied, and subnormals are slow
            turn(from, key, {rotation, turned}, positions[t], size, 1, 1);
            for (Size i = 0; i < size; i++) keys[i * PAGE + place] = key[i];
            memcpy(keys + to_values + place * size, from + kv_heads * size, size * sizeof(float));
        }
    });
    const Size most = tokens_in_job(tokens, group), parts = ceil_div(tokens, most), pitch = score_pitch(columns);
    parallel_for(threads, kv_heads * parts, 1, [=](Size job) {
        FlushToZero flush;
        const Size head = job / parts, first = job % parts * most;
        const PageReaders readers{positions + first, slots + first, table, least(most, tokens - first), columns, window};
        const Size rows = readers.tokens * group;  // the query heads of a token lie side by side
        float* const scores = scratch + thread_index() * scratch_floats;
        float *const q = scores + rows * pitch, *const sums = q + rows * size, *const totals = sums + rows * size;
        for (Size r = 0; r < rows; r++) {
            const Size t = first + r / group;
            turn(qkv + t * stride + (head * group + r % group) * size, q + r * size, {rotation, turned}, positions[t], size, 1, 1.0f / sqrtf(float(size)));
        }
        readers.each_visit([&](const PageVisit& visit, Size next) {
            const Size r = visit.token * group;
            page_product<PAGE / LANES>(q + r * size, size, visit.count * group, keys_in(visit.page, head), PAGE, size, true,
                                       scores + r * pitch + visit.column * PAGE, pitch, keys_in(next, head));
        });
        for (Size r = 0; r < rows; r++) {
            const Size from = readers.first_seen(r / group);
            float top;
            totals[r] = exponentiate(scores + r * pitch + from, readers.positions[r / group] + 1 - from, top);
        }
        memset(sums, 0, rows * size * sizeof(float));
        readers.each_visit([&](const PageVisit& visit, Size next) {
            const Size r = visit.token * group, count = visit.count * group, depth = visit.to - visit.from;
            const float* const weights = scores + r * pitch + visit.from;
            const float* const values = keys_in(visit.page, head) + to_values + visit.from % PAGE * size;
            const float* const ahead = keys_in(next, head) + to_values;
            float* const out = sums + r * size;
            Size i = 0;
            for (; i + PANEL <= size; i += PANEL) page_product<TILE_VECTORS>(weights, pitch, count, values + i, size, depth, false, out + i, size, ahead + i * PAGE);
            for (; i + LANES <= size; i += LANES) page_product<1>(weights, pitch, count, values + i, size, depth, false, out + i, size, ahead + i * PAGE);
            for (; i < size; i++)
                for (Size row = 0; row < count; row++)
                    for (Size k = 0; k < depth; k++) out[row * size + i] = fmaf(weights[row * pitch + k], values[k * size + i], out[row * size + i]);
        });
        for (Size r = 0; r < rows; r++) {
            float* const to = y + ((first + r / group) * heads + head * group + r % group) * size;
            each_vector(size, [&](Size i, Size left) { store(to + i, mul(load(sums + r * size + i, left), splat(1 / totals[r])), left); });
        }
    });
}
