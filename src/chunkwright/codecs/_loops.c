/* Loops over many small chunks or blocks, whose body belongs to a library that is loaded already.
 *
 * In Python, each turn would take the GIL, which costs more than the work itself. The library's
 * function comes as an address, so this links to nothing. Each loop has a twin in Python.
 */
#include <Python.h>

#include "_pieces.h"

/* Whether the library's function, with its state, turns all of `in` into just `out`. */
typedef bool Decode(uintptr_t function, void *state, const void *in, size_t in_nbytes, void *out,
                    size_t out_nbytes);

/* libdeflate_zlib_decompress_ex, or gzip's. With no place for the size, it demands a full output. */
static bool inflate(uintptr_t function, void *state, const void *in, size_t in_nbytes, void *out,
                    size_t out_nbytes)
{
    typedef int Function(void *, const void *, size_t, void *, size_t, size_t *, size_t *);
    size_t used_nbytes;
    return !((Function *)function)(state, in, in_nbytes, out, out_nbytes, &used_nbytes, NULL) &&
           used_nbytes == in_nbytes;
}

/* ZSTD_decompressDCtx. It gives the decoded size, or an error code that is larger than any. */
static bool unzstd(uintptr_t function, void *state, const void *in, size_t in_nbytes, void *out,
                   size_t out_nbytes)
{
    typedef size_t Function(void *, void *, size_t, const void *, size_t);
    return ((Function *)function)(state, out, out_nbytes, in, in_nbytes) == out_nbytes;
}

/* It stops at a payload that does not fill its share of the staging, and counts those before. */
static PyObject *decode_all(PyObject *args, Decode *decode)
{
    unsigned long long function, state;
    PyObject *sequence;
    Py_buffer staging;
    if (!PyArg_ParseTuple(args, "KKOw*", &function, &state, &sequence, &staging))
        return NULL;
    Pieces payloads = {0};
    Py_ssize_t done = 0;
    if (borrow_pieces(&payloads, sequence) && payloads.count) {
        size_t nbytes = (size_t)(staging.len / payloads.count);
        char *out = staging.buf;
        Py_BEGIN_ALLOW_THREADS
        while (done < payloads.count &&
               decode((uintptr_t)function, (void *)(uintptr_t)state, payloads.each[done].start,
                      (size_t)payloads.each[done].nbytes, out + (size_t)done * nbytes, nbytes))
            done++;
        Py_END_ALLOW_THREADS
    }
    release_pieces(&payloads);
    PyBuffer_Release(&staging);
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(done);
}

static PyObject *inflate_all(PyObject *Py_UNUSED(module), PyObject *args)
{
    return decode_all(args, inflate);
}

static PyObject *unzstd_all(PyObject *Py_UNUSED(module), PyObject *args)
{
    return decode_all(args, unzstd);
}

/* LZ4_compress_fast. It gives the compressed size, or 0 if that is more than the room. */
typedef int Compress(const char *in, char *out, int in_nbytes, int room_nbytes, int acceleration);

/* That of _bits.c. It gives the bytes that it has done. */
typedef size_t Transpose(const uint8_t *in, uint8_t *out, size_t nbytes, size_t itemsize,
                         size_t block_nbytes);

static PyObject *lz4_blocks(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long compressor, transposer;
    Py_buffer in, out;
    int block_nbytes, acceleration, itemsize;
    if (!PyArg_ParseTuple(args, "Ky*iiw*(Ki)", &compressor, &in, &block_nbytes, &acceleration, &out,
                          &transposer, &itemsize))
        return NULL;
    Compress *compress = (Compress *)(uintptr_t)compressor;
    Transpose *transpose = (Transpose *)(uintptr_t)transposer;
    Py_ssize_t done = 0, written = 0;
    Py_BEGIN_ALLOW_THREADS
    uint8_t bits[16384];
    while (block_nbytes > 0 && done < in.len && out.len - written > 4) {
        const uint8_t *block = (uint8_t *)in.buf + done;
        uint8_t *frame = (uint8_t *)out.buf + written;
        size_t plain = (size_t)Py_MIN(in.len - done, block_nbytes);
        if (transpose) {
            if (plain > sizeof bits || itemsize < 1 || !transpose(block, bits, plain, itemsize, plain))
                break;
            block = bits;
        }
        int room = (int)Py_MIN(out.len - written - 4, INT_MAX);
        int packed = compress((const char *)block, (char *)frame + 4, (int)plain, room, acceleration);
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
    {"unzstd_all", unzstd_all, METH_VARARGS, NULL},
    {"inflate_all", inflate_all, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "chunkwright.codecs._loops",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__loops(void) { return PyModuleDef_Init(&definition); }
