/* The byte shuffle of a run of items. Byte b of item i lies at planes[b * plane_nbytes + i].
 *
 * It is written in the vector types of GCC and Clang, which become SSE2 on x86-64 and NEON on
 * Arm. Those outrun memory already, so there is nothing to dispatch at run time.
 */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

enum { LANES = 16 };
typedef uint8_t byte;
typedef byte vector __attribute__((vector_size(LANES)));

#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (vector){__VA_ARGS__})
#endif

/* Every routine moves bytes either way, so each has one body. `pack` is towards the chunk. */
INLINE void move(bool pack, byte *in_chunk, byte *in_array, size_t nbytes)
{
    memcpy(pack ? in_chunk : in_array, pack ? in_array : in_chunk, nbytes);
}

/* Interleave the two halves of `size` vectors, which rotates each byte's index left by a bit. */
INLINE void riffle(vector *v, int size)
{
    vector mixed[LANES];
    UNROLL for (int i = 0; i < size / 2; i++) {
        vector a = v[i], b = v[i + size / 2];
        mixed[2 * i] = PICK(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        mixed[2 * i + 1] = PICK(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
    UNROLL for (int i = 0; i < size; i++) v[i] = mixed[i];
}

/* For sizes that are powers of two. A byte's index is (item, plane) on one side and (plane, item)
 * on the other, so a rotation turns either into the other. The last step overlaps the one before.
 */
INLINE void transpose_vectors(bool pack, byte *planes, ptrdiff_t plane_nbytes, byte *items,
                              ptrdiff_t count, int size)
{
    for (ptrdiff_t next = 0; next < count; next += LANES) {
        ptrdiff_t at = next + LANES <= count ? next : count - LANES;
        vector v[LANES];
        UNROLL for (int i = 0; i < size; i++)
            memcpy(&v[i], pack ? items + at * size + i * LANES : planes + i * plane_nbytes + at,
                   LANES);
        UNROLL for (int span = pack ? LANES : size; span > 1; span /= 2) riffle(v, size);
        UNROLL for (int i = 0; i < size; i++)
            memcpy(pack ? planes + i * plane_nbytes + at : items + at * size + i * LANES, &v[i],
                   LANES);
    }
}

/* For any size, a few items at a time so that they stay in cache from plane to plane. */
INLINE void transpose_bytes(bool pack, byte *planes, ptrdiff_t plane_nbytes, byte *items,
                            ptrdiff_t count, ptrdiff_t size)
{
    for (ptrdiff_t start = 0; start < count; start += 128) {
        ptrdiff_t stop = count - start < 128 ? count : start + 128;
        for (ptrdiff_t plane = 0; plane < size; plane++)
            _Pragma("GCC unroll 4") for (ptrdiff_t i = start; i < stop; i++)
                move(pack, planes + plane * plane_nbytes + i, items + i * size + plane, 1);
    }
}

INLINE void transpose_any(bool pack, byte *planes, ptrdiff_t plane_nbytes, byte *items,
                          ptrdiff_t count, ptrdiff_t size)
{
    switch (count < LANES ? 0 : size) {
    case 1: move(pack, planes, items, (size_t)count); break;
    case 2: transpose_vectors(pack, planes, plane_nbytes, items, count, 2); break;
    case 4: transpose_vectors(pack, planes, plane_nbytes, items, count, 4); break;
    case 8: transpose_vectors(pack, planes, plane_nbytes, items, count, 8); break;
    case 16: transpose_vectors(pack, planes, plane_nbytes, items, count, 16); break;
    default: transpose_bytes(pack, planes, plane_nbytes, items, count, size);
    }
}

static void transpose(bool pack, byte *planes, ptrdiff_t plane_nbytes, byte *items,
                      ptrdiff_t count, ptrdiff_t size)
{
    if (pack)
        transpose_any(true, planes, plane_nbytes, items, count, size);
    else
        transpose_any(false, planes, plane_nbytes, items, count, size);
}
