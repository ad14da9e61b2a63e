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

enum { LANES = 32, MOST_BLOCK_NBYTES = 16384 };

/* Bit k of byte b of every item goes to row 8 b + k, the first item in the lowest bit. */
__attribute__((target("avx2"), always_inline)) static inline void
transpose_block(const uint8_t *in, uint8_t *out, size_t items, size_t itemsize)
{
    uint8_t planes[MOST_BLOCK_NBYTES];
    size_t row_nbytes = items / 8;
    for (size_t item = 0; item < items; item++)
        for (size_t byte = 0; byte < itemsize; byte++)
            planes[byte * items + item] = in[item * itemsize + byte];
    for (size_t byte = 0; byte < itemsize; byte++)
        for (size_t item = 0; item < items; item += LANES) {
            __m256i lanes = _mm256_loadu_si256((const __m256i *)(planes + byte * items + item));
            for (size_t bit = 8; bit--; lanes = _mm256_add_epi8(lanes, lanes)) {
                int32_t highest = _mm256_movemask_epi8(lanes);
                memcpy(out + (8 * byte + bit) * row_nbytes + item / 8, &highest, sizeof highest);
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
    int suits = block_nbytes <= MOST_BLOCK_NBYTES && block_nbytes % (LANES * itemsize) == 0;
    if (!suits || !__builtin_cpu_supports("avx2"))
        return 0;
    return transpose_wide(in, out, nbytes, itemsize, block_nbytes);
}
#else
#define transpose_blocks(...) 0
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

static PyMethodDef methods[] = {
    {"transpose", transpose, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "chunkwright.codecs._bits",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__bits(void) { return PyModuleDef_Init(&definition); }
