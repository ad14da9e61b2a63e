/* Two loops over many small chunks, whose bodies belong to libraries that are loaded already.
 *
 * In Python, each turn would take the GIL, which costs more than the work itself. The libraries'
 * functions come as addresses, so this links to nothing. Both loops have a twin in Python.
 */
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

/* libdeflate_zlib_decompress. With no place for the size, it demands an output that is full. */
typedef int Inflate(void *state, const void *in, size_t in_nbytes, void *out, size_t out_nbytes,
                    size_t *actual_nbytes);

static PyObject *inflate_all(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long function, state;
    PyObject *payloads;
    Py_buffer staging;
    if (!PyArg_ParseTuple(args, "KKOw*", &function, &state, &payloads, &staging))
        return NULL;
    Py_ssize_t count = PySequence_Size(payloads), lent = 0, done = 0;
    Py_buffer *views = count < 0 ? NULL : PyMem_Calloc((size_t)count, sizeof *views);
    if (count >= 0 && !views)
        PyErr_NoMemory();
    for (; views && lent < count; lent++) {
        PyObject *payload = PySequence_GetItem(payloads, lent);
        bool borrowed = payload && PyObject_GetBuffer(payload, &views[lent], PyBUF_SIMPLE) == 0;
        Py_XDECREF(payload);
        if (!borrowed)
            break;
    }
    if (count > 0 && lent == count) {
        Inflate *inflate = (Inflate *)(uintptr_t)function;
        size_t nbytes = (size_t)(staging.len / count);
        char *out = staging.buf;
        Py_BEGIN_ALLOW_THREADS
        while (done < count && inflate((void *)(uintptr_t)state, views[done].buf,
                                       (size_t)views[done].len, out + (size_t)done * nbytes,
                                       nbytes, NULL) == 0)
            done++;
        Py_END_ALLOW_THREADS
    }
    while (lent)
        PyBuffer_Release(&views[--lent]);
    PyMem_Free(views);
    PyBuffer_Release(&staging);
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(done);
}

typedef struct {
    uint64_t rank, capacity, count;
    uint64_t rows[]; /* A chunk's first cell on each axis, then its mask, offset and size. */
} Listing;

/* For H5Dchunk_iter. It counts every chunk, and keeps those that there is room for. */
static int note_chunk(const uint64_t *corner, unsigned mask, uint64_t offset, uint64_t nbytes,
                      Listing *listing)
{
    if (listing->count < listing->capacity) {
        uint64_t *row = listing->rows + listing->count * (listing->rank + 3);
        for (uint64_t axis = 0; axis < listing->rank; axis++)
            *row++ = corner[axis];
        row[0] = mask;
        row[1] = offset;
        row[2] = nbytes;
    }
    listing->count++;
    return 0;
}

static PyObject *note_chunk_address(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromUnsignedLongLong((uintptr_t)note_chunk);
}

static PyMethodDef methods[] = {
    {"inflate_all", inflate_all, METH_VARARGS, NULL},
    {"note_chunk_address", note_chunk_address, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "chunkwright.codecs._loops",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__loops(void) { return PyModuleDef_Init(&definition); }
