/* Bitshuffle's transpose, with AVX2.
 *
 * It does the whole blocks that it can and says how many bytes those were. imagecodecs does the
 * rest, which on another processor is all.
 */
#include <Python.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#define WIDE __attribute__((target("avx2"), always_inline)) static inline

enum { LANES = 32, RUN = 8 * LANES, MOST_ITEMSIZE = 4 };

/* From eight vectors of consecutive bytes, to eight of which the j-th has every byte 8 i + j. */
WIDE void deal_bytes(const uint8_t *in, __m256i *rows)
{
    const __m256i pairs = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15));
    for (int row = 0; row < 8; row++) {
        const __m128i *low = (const __m128i *)in + row;
        __m256i halves = _mm256_set_m128i(_mm_loadu_si128(low + 8), _mm_loadu_si128(low));
        rows[row] = _mm256_shuffle_epi8(halves, pairs);
    }
    for (int round = 0; round < 3; round++) {
        __m256i mixed[8];
        for (int row = 0; row < 4; row++) {
            mixed[2 * row] = _mm256_unpacklo_epi16(rows[row], rows[row + 4]);
            mixed[2 * row + 1] = _mm256_unpackhi_epi16(rows[row], rows[row + 4]);
        }
        for (int row = 0; row < 8; row++)
            rows[row] = mixed[row];
    }
}

/* One of the three steps that trade bit k of row j for bit j of row k, in every byte. */
WIDE void trade_bits(__m256i *rows, int distance, char lower_bits)
{
    for (int row = 0; row < 8; row++)
        if (!(row & distance)) {
            __m256i *low = rows + row, *high = low + distance;
            __m256i differing = _mm256_xor_si256(_mm256_srli_epi16(*low, distance), *high);
            differing = _mm256_and_si256(differing, _mm256_set1_epi8(lower_bits));
            *high = _mm256_xor_si256(*high, differing);
            *low = _mm256_xor_si256(*low, _mm256_slli_epi16(differing, distance));
        }
}

/* Bit k of byte b of every item goes to row 8 b + k, the first item in the lowest bit. */
WIDE void transpose_block(const uint8_t *in, uint8_t *out, size_t items, size_t itemsize)
{
    for (size_t first = 0; first < items; first += RUN) {
        uint8_t planes[MOST_ITEMSIZE * RUN];
        for (size_t item = 0; item < RUN; item++)
            for (size_t byte = 0; byte < itemsize; byte++)
                planes[byte * RUN + item] = in[(first + item) * itemsize + byte];
        for (size_t byte = 0; byte < itemsize; byte++) {
            __m256i rows[8];
            deal_bytes(planes + byte * RUN, rows);
            trade_bits(rows, 1, 0x55);
            trade_bits(rows, 2, 0x33);
            trade_bits(rows, 4, 0x0f);
            for (size_t bit = 0; bit < 8; bit++)
                _mm256_storeu_si256((__m256i *)(out + ((8 * byte + bit) * items + first) / 8),
                                    rows[bit]);
        }
    }
}

__attribute__((target("avx2"))) static size_t
transpose_wide(const uint8_t *in, uint8_t *out, size_t nbytes, size_t itemsize, size_t block_nbytes)
{
    size_t done = 0, items = block_nbytes / itemsize;
    for (; nbytes - done >= block_nbytes; done += block_nbytes)
        switch (itemsize) { /* With a constant size, the first loop becomes vectors too. */
        case 1: transpose_block(in + done, out + done, items, 1); break;
        case 2: transpose_block(in + done, out + done, items, 2); break;
        case 4: transpose_block(in + done, out + done, items, 4); break;
        default: return 0;
        }
    return done;
}

static size_t
transpose_blocks(const uint8_t *in, uint8_t *out, size_t nbytes, size_t itemsize, size_t block_nbytes)
{
    if (block_nbytes % (RUN * itemsize) || !__builtin_cpu_supports("avx2"))
        return 0;
    return transpose_wide(in, out, nbytes, itemsize, block_nbytes);
}
#else
static size_t
transpose_blocks(const uint8_t *in, uint8_t *out, size_t nbytes, size_t itemsize, size_t block_nbytes)
{
    return 0;
}
#endif

static PyObject *transpose(PyObject *module, PyObject *arguments)
{
    Py_buffer in, out;
    int itemsize, block_nbytes;
    size_t done = 0;
    if (!PyArg_ParseTuple(arguments, "y*w*ii", &in, &out, &itemsize, &block_nbytes))
        return NULL;
    if (out.len < in.len || itemsize < 1 || block_nbytes < 1) {
        PyErr_SetString(PyExc_ValueError, "the output is too short, or a size is not positive");
    } else {
        Py_BEGIN_ALLOW_THREADS
        done = transpose_blocks(in.buf, out.buf, (size_t)in.len, itemsize, block_nbytes);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : PyLong_FromSize_t(done);
}

/* For a loop in C that compresses each block while it is in the nearest cache. */
static PyObject *address(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    return PyLong_FromUnsignedLongLong((uintptr_t)transpose_blocks);
}

static PyMethodDef methods[] = {
    {"address", address, METH_NOARGS, NULL},
    {"transpose", transpose, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "chunkwright.codecs._bits",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__bits(void) { return PyModuleDef_Init(&definition); }
