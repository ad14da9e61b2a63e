/* Loops over many small chunks or blocks, whose body belongs to a library that is loaded already.
 *
 * In Python, each turn would take the GIL, which costs more than the work itself. The library's
 * function comes as an address, so this links to nothing. Each loop has a twin in Python.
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

/* LZ4_compress_fast. It gives the compressed size, or 0 if that is more than the room. */
typedef int Compress(const char *in, char *out, int in_nbytes, int room_nbytes, int acceleration);

static PyObject *lz4_blocks(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long function;
    Py_buffer in, out;
    int block_nbytes, acceleration;
    if (!PyArg_ParseTuple(args, "Ky*iiw*", &function, &in, &block_nbytes, &acceleration, &out))
        return NULL;
    Compress *compress = (Compress *)(uintptr_t)function;
    Py_ssize_t done = 0, written = 0;
    Py_BEGIN_ALLOW_THREADS
    while (block_nbytes > 0 && done < in.len && out.len - written > 4) {
        uint8_t *frame = (uint8_t *)out.buf + written;
        int plain = (int)Py_MIN(in.len - done, block_nbytes);
        int room = (int)Py_MIN(out.len - written - 4, INT_MAX);
        int packed = compress((char *)in.buf + done, (char *)frame + 4, plain, room, acceleration);
        if (packed <= 0)
            break;
        for (int byte = 0; byte < 4; byte++)
            frame[byte] = (uint8_t)(packed >> (24 - 8 * byte));
        done += plain;
        written += 4 + (Py_ssize_t)packed;
    }
    Py_END_ALLOW_THREADS
    bool whole = done == in.len;
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    return PyLong_FromSsize_t(whole ? written : 0);
}

static PyMethodDef methods[] = {
    {"lz4_blocks", lz4_blocks, METH_VARARGS, NULL},
    {"inflate_all", inflate_all, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "chunkwright.codecs._loops",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__loops(void) { return PyModuleDef_Init(&definition); }
