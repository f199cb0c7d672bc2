// What the 16-bit and the 8-bit product share: c = a . b, where b is packed beforehand and a is rounded a band of rows at a time.
#pragma once

namespace {

constexpr Size DEPTH_BLOCK = 512;
constexpr Size STRIP = 48;  // rows of a rounded together: whole tiles and whole vectors
constexpr Size BAND = 2 * STRIP;
constexpr Size TILE = TILE_ROWS * TILE_VECTORS;  // vectors
constexpr float SHORTEST = 1e-16f;               // of a block's Euclidean length; below that, squares underflow

// The depth is cut into even blocks, each a multiple of `unit`.
inline Size block_depth(Size depth, Size unit) { return round_up(ceil_div(depth, ceil_div(depth, DEPTH_BLOCK)), unit); }

// A matrix of floats as it is stored: its lines are rows or columns, and lie `stride` apart.
struct Lines {
    const float* x;
    Size stride;

    Lines from(Size line, Size at) const { return {x + line * stride + at, stride}; }
    Floats get(Size line, Size at, Size left) const { return load(x + line * stride + at, left); }
    void expect(Size line, Size count) const { prefetch(x + line * stride, count); }
};

// Cache lines that a tile asks for while it computes, one for each word. Asked for all at once, they would stall the core.
using Wish = const void*;

class Wishes {
    static constexpr Size MOST = DEPTH_BLOCK / 2;
    Size count = 0;

  public:
    Wish lines[MOST];

    Wishes() {
        for (Wish& line : lines) line = this;
    }

    void clear() { count = 0; }  // those that are not replaced do no harm

    // Of 4-byte values.
    void add(const void* first, Size values) {
        const Size more = least(ceil_div(values, 16), MOST - count);
        for (Size i = 0; i < more; i++) lines[count + i] = static_cast<const char*>(first) + 64 * i;
        count += more;
    }
};

// A tile of the result: c = onto + value(row, vector). `onto` may be null.
struct Corner {
    Size rows, columns;
    const float* onto;
    float* c;
    Size stride;
    Size onto_stride = stride;  // 0 adds one row, a bias, to all

    void expect(Wishes& wishes) const {
        for (Size r = 0; r < rows; r++) wishes.add(c + r * stride, PANEL);
        for (Size r = 0; r < rows && onto && onto != c && onto_stride; r++) wishes.add(onto + r * onto_stride, PANEL);
    }

    void prefetch_rows() const {
        for (Size r = 0; r < rows; r++) prefetch(c + r * stride, PANEL);
        for (Size r = 0; r < rows && onto && onto != c; r++) prefetch(onto + r * onto_stride, PANEL);
    }

    template <class Value> void put(Value value) const {
        const auto write = [=, *this](Size width) {
            for (Size r = 0; r < rows; r++)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    if (const Size left = width - v * LANES, at = r * stride + v * LANES; left > 0)
                        store(c + at, onto ? add(value(r, v), load(onto + r * onto_stride + v * LANES, left)) : value(r, v), left);
        };
        columns == PANEL ? write(PANEL) : write(columns);
    }

    void put_scaled(const Ints* sums, const float* row_scales, const void* column_scales) const {
        Floats scales[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) scales[v] = from_bits(load_ints(static_cast<const char*>(column_scales) + 4 * v * LANES));
        put([=](Size r, int v) { return mul(mul(to_floats(sums[r * TILE_VECTORS + v]), splat(row_scales[r])), scales[v]); });
    }
};

// b is packed block by block, and within each, panel by panel. In words.
template <class Band> Size packed_size(Size depth, Size columns) {
    const Size block = block_depth(depth, Band::UNIT);
    return ceil_div(depth, block) * ceil_div(columns, PANEL) * Band::panel_size(block);
}

// fill(k, depth, column, width, panel) packs one.
template <class Band, class Fill> void pack_panels(Size threads, Size depth, Size columns, int32_t* packed, Fill fill) {
    const Size block = block_depth(depth, Band::UNIT), panels = ceil_div(columns, PANEL), jobs = ceil_div(depth, block) * panels;
    parallel_for(threads_for(depth * columns, threads), jobs, 1, [=](Size job) {
        FlushToZero flush;
        const Size k = job / panels * block, n = job % panels * PANEL;
        fill(k, least(block, depth - k), n, least(PANEL, columns - n), packed + job * Band::panel_size(block));
    });
}

// A band stays in the cache while b streams by. How the work is shared out changes no sum.
template <class Band>
void multiply_in_bands(Size threads, Lines a, bool by_columns, const int32_t* packed, Size rows, Size depth, Size columns, bool lower,
                       const float* onto, Size onto_stride, float* c, Size stride) {
    const Size block = block_depth(depth, Band::UNIT), panels = ceil_div(columns, PANEL), panel_size = Band::panel_size(block);
    // The top rows are done last, and in thin bands, so that the threads finish together.
    const bool is_tall = rows >= 4 * STRIP * threads;
    const Size thin = STRIP / 2, thins = is_tall ? 2 * threads : 0, tall = is_tall ? BAND : STRIP, bands = thins + ceil_div(rows - thins * thin, tall);
    const auto top_of = [=](Size band) { return least(rows, least(band, thins) * (thin - tall) + band * tall); };
    const Size parts = least(ceil_div(4 * threads, bands), ceil_div(columns, 256)), share = ceil_div(panels, parts);
    parallel_for(threads, bands * parts, 1, [=](Size turn) {
        FlushToZero flush;
        const Size job = bands * parts - 1 - turn;
        const Size top = top_of(job / parts), height = top_of(job / parts + 1) - top, tiles = ceil_div(height, TILE_ROWS), part = panel_size / tiles;
        const Size first = job % parts * share, last = least(least(panels, first + share), lower ? ceil_div(top + height, PANEL) : panels);
        Band band;
        Wishes wishes;
        for (Size k = 0; k < depth && first < last; k += block) {
            const Size deep = least(block, depth - k);
            by_columns ? band.read_by_columns(a.from(k, top), height, deep) : band.read_by_rows(a.from(top, k), height, deep);
            const float* const before = k ? c : onto;
            const Size before_stride = k ? stride : onto_stride;
            for (Size p = first; p < last; p++) {
                const int32_t* const panel = packed + (k / block * panels + p) * panel_size;
                for (Size t = 0; t < tiles; t++) {
                    const Size row = t * TILE_ROWS, at = (top + row) * stride + p * PANEL;
                    const float* const added = before ? before + (top + row) * before_stride + p * PANEL : nullptr;
                    const Corner corner{least(TILE_ROWS, height - row), least(PANEL, columns - p * PANEL), added, c + at, stride, before_stride};
                    wishes.clear();
                    corner.expect(wishes);
                    wishes.add(panel + panel_size + t * part, part);  // of the next panel
                    by_columns ? band.template multiply<true>(row, panel, deep, wishes.lines, corner)
                               : band.template multiply<false>(row, panel, deep, wishes.lines, corner);
                }
            }
        }
    });
}

}  // namespace
