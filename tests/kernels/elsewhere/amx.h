// Included before avx512amx.cpp, this does what Intel's manual says that its tile instructions do.
#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace emulated {

inline thread_local uint8_t config[64], tiles[8][16][64];

inline int rows(int tile) { return config[48 + tile]; }
inline int row_bytes(int tile) { return config[16 + 2 * tile]; }
inline void require(bool holds) { if (!holds) abort(); }

inline void load_config(const void* from) {
    memcpy(config, from, 64);
    require(config[0] == 1);
    for (int i = 1; i < 16; i++) require(config[i] == 0);
    for (int tile = 0; tile < 16; tile++) require(tile < 8 ? rows(tile) <= 16 && row_bytes(tile) <= 64 : !rows(tile) && !row_bytes(tile));
}

inline void load(int tile, const void* from, long stride) {
    require(rows(tile));
    for (int r = 0; r < rows(tile); r++) memcpy(tiles[tile][r], static_cast<const char*>(from) + r * stride, row_bytes(tile));
}

inline void store(int tile, void* to, long stride) {
    for (int r = 0; r < rows(tile); r++) memcpy(static_cast<char*>(to) + r * stride, tiles[tile][r], row_bytes(tile));
}

inline void signed_by_unsigned(int c, int a, int b) {
    require(rows(c) == rows(a) && row_bytes(c) == row_bytes(b) && row_bytes(a) == 4 * rows(b));
    for (int m = 0; m < rows(c); m++)
        for (int n = 0; n < row_bytes(c) / 4; n++) {
            uint32_t sum;
            memcpy(&sum, tiles[c][m] + 4 * n, 4);
            for (int k = 0; k < row_bytes(a); k++) sum += int8_t(tiles[a][m][k]) * tiles[b][k / 4][4 * n + k % 4];
            memcpy(tiles[c][m] + 4 * n, &sum, 4);
        }
}

}  // namespace emulated

#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define _tile_loadconfig emulated::load_config
#define _tile_release() memset(emulated::config, 0, 64)
#define _tile_loadd emulated::load
#define _tile_stored emulated::store
#define _tile_dpbsud emulated::signed_by_unsigned
