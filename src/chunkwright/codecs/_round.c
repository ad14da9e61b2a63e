/* Round floats in place, to a power of two and then to a count of bits. Ties go to even.
 *
 * The loops have no branches, so that compilers make vectors of them. The twin, which says the
 * same more plainly, is in rounding.py.
 */
#include <Python.h>
#include <float.h>
#include <stdint.h>
#include <string.h>

#if FLT_EVAL_METHOD != 0 || defined(__FAST_MATH__)
#error "each sum must be rounded to its own type"
#endif

/* Before AVX2, x86 cannot compare a vector of 64-bit words. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define WIDE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE
#endif

enum { RUN = 1024 }; /* Values at a time: they stay in the nearest cache between the loops. */

#define DEFINE_ROUND(NAME, FLOAT, WORD)                                                            \
    static inline WORD NAME##_word(FLOAT value)                                                    \
    {                                                                                              \
        WORD word;                                                                                 \
        memcpy(&word, &value, sizeof word);                                                        \
        return word;                                                                               \
    }                                                                                              \
                                                                                                   \
    static inline FLOAT NAME##_float(WORD word)                                                    \
    {                                                                                              \
        FLOAT value;                                                                               \
        memcpy(&value, &word, sizeof value);                                                       \
        return value;                                                                              \
    }                                                                                              \
                                                                                                   \
    static inline WORD NAME##_choose(int first, WORD a, WORD b)                                    \
    {                                                                                              \
        WORD mask = -(WORD)first;                                                                  \
        return (a & mask) | (b & ~mask);                                                           \
    }                                                                                              \
                                                                                                   \
    WIDE static double NAME(char *cells, size_t count, FLOAT shift, int dropped, FLOAT least,      \
                            FLOAT greatest, const char *marks, size_t mark_count, FLOAT normal)    \
    {                                                                                              \
        const WORD sign = (WORD)1 << (8 * sizeof(WORD) - 1), low = ((WORD)1 << dropped) - 1;       \
        const WORD odd = dropped > 0;                                                              \
        WORD old[RUN], new[RUN], largest = 0;                                                      \
        for (size_t n; (n = count < RUN ? count : RUN); count -= n, cells += n * sizeof(WORD)) {   \
            memcpy(old, cells, n * sizeof(WORD));                                                  \
            for (size_t i = 0; i < n; i++) {                                                       \
                FLOAT x = NAME##_float(old[i]), size = NAME##_float(old[i] & ~sign);               \
                WORD r = NAME##_word((size + shift) - shift);                                      \
                r = NAME##_choose(size < shift, r, old[i] & ~sign);                                \
                WORD shorter = (r + (low >> 1) + ((r >> dropped) & odd)) & ~low;                   \
                r = NAME##_choose(NAME##_float(r) >= normal, shorter, r);                          \
                r = NAME##_choose(NAME##_float(r) > 0, r | (old[i] & sign), 0);                    \
                r = NAME##_choose(NAME##_float(r) < least, NAME##_word(least), r);                 \
                r = NAME##_choose(NAME##_float(r) > greatest, NAME##_word(greatest), r);           \
                new[i] = NAME##_choose((x >= least) & (x <= greatest) & (x != 0), r, old[i]);      \
            }                                                                                      \
            for (size_t m = 0; m < mark_count; m++) {                                              \
                FLOAT mark;                                                                        \
                memcpy(&mark, marks + m * sizeof mark, sizeof mark);                               \
                for (size_t i = 0; i < n; i++) {                                                   \
                    int met = (NAME##_float(old[i]) == mark) | (NAME##_float(new[i]) == mark);     \
                    new[i] = NAME##_choose(met, old[i], new[i]);                                   \
                }                                                                                  \
            }                                                                                      \
            for (size_t i = 0; i < n; i++) {                                                       \
                WORD error = NAME##_word(NAME##_float(new[i]) - NAME##_float(old[i])) & ~sign;     \
                error = NAME##_choose(new[i] != old[i], error, 0);                                 \
                largest = error > largest ? error : largest; /* Sizes sort as their bits do. */    \
            }                                                                                      \
            memcpy(cells, new, n * sizeof(WORD));                                                  \
        }                                                                                          \
        return NAME##_float(largest);                                                              \
    }

DEFINE_ROUND(singles, float, uint32_t)
DEFINE_ROUND(doubles, double, uint64_t)

static PyObject *round_cells(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer cells, marks;
    int itemsize, dropped;
    double shift, least, greatest, largest = 0;
    if (!PyArg_ParseTuple(args, "w*ididdy*", &cells, &itemsize, &shift, &dropped, &least, &greatest,
                          &marks))
        return NULL;
    int digits = itemsize == 4 ? FLT_MANT_DIG : itemsize == 8 ? DBL_MANT_DIG : 0;
    if (dropped < 0 || dropped >= digits) {
        PyErr_SetString(PyExc_ValueError, "the values are no floats with so many bits");
    } else {
        size_t count = (size_t)(cells.len / itemsize), mark_count = (size_t)(marks.len / itemsize);
        Py_BEGIN_ALLOW_THREADS
        largest = itemsize == 4 ? singles(cells.buf, count, (float)shift, dropped, (float)least,
                                          (float)greatest, marks.buf, mark_count, FLT_MIN)
                                : doubles(cells.buf, count, shift, dropped, least, greatest,
                                          marks.buf, mark_count, DBL_MIN);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&cells);
    PyBuffer_Release(&marks);
    return PyErr_Occurred() ? NULL : PyFloat_FromDouble(largest);
}

static PyMethodDef methods[] = {
    {"round_cells", round_cells, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "chunkwright.codecs._round",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__round(void) { return PyModuleDef_Init(&definition); }
