/* The kernel's face to Python: every size is checked here, before any byte moves.
 * kernel.py documents the calls, and kernel_numpy.py does the same in NumPy.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "_copy.h"
#include "_pieces.h"

/* Below this, handing the GIL to another thread and waiting for it costs more than the copy. */
enum { WORTH_RELEASING_NBYTES = 16384 };

static PyThreadState *release_gil(double nbytes)
{
    return nbytes < WORTH_RELEASING_NBYTES ? NULL : PyEval_SaveThread();
}

static void regain_gil(PyThreadState *state)
{
    if (state)
        PyEval_RestoreThread(state);
}

/* What a call borrows or allocates. All zeros is a valid state to release. */
typedef struct {
    Job job;
    Py_buffer array, origins;
    Py_ssize_t count, chunk_nbytes;
    byte **chunks;
    Pieces pieces;
} Call;

static PyObject *end_call(Call *call, bool ready)
{
    if (ready && call->chunk_nbytes) {
        PyThreadState *state = release_gil((double)call->count * (double)call->chunk_nbytes);
        move_chunks(&call->job, call->chunks, call->origins.buf, call->count);
        regain_gil(state);
    }
    release_pieces(&call->pieces);
    PyMem_Free(call->chunks);
    PyBuffer_Release(&call->origins);
    PyBuffer_Release(&call->array);
    return ready ? Py_NewRef(Py_None) : NULL;
}

static bool read_chunk_shape(Call *call, PyObject *chunk_shape)
{
    Job *job = &call->job;
    if (PyTuple_Size(chunk_shape) != job->rank)
        return refuse("the chunks and the array must have one rank");
    job->chunk_items = 1;
    for (int d = 0; d < job->rank; d++) {
        Py_ssize_t length = PyNumber_AsSsize_t(PyTuple_GetItem(chunk_shape, d), PyExc_ValueError);
        if (length == -1 && PyErr_Occurred())
            return false;
        if (length < 0 || __builtin_mul_overflow(job->chunk_items, length, &job->chunk_items))
            return refuse("the chunk shape is negative or too large");
        job->chunk_shape[d] = length;
    }
    if (__builtin_mul_overflow(job->chunk_items, job->itemsize, &call->chunk_nbytes))
        return refuse("the chunk shape is too large");
    return true;
}

/* No format is asked of the array, so NumPy lends even the dtypes that formats cannot spell. */
static bool begin_call(Call *call, PyObject *array, int access, PyObject *chunk_shape,
                       PyObject *origins, bool shuffled)
{
    Job *job = &call->job;
    if (PyObject_GetBuffer(array, &call->array, PyBUF_STRIDES | access) < 0 ||
        PyObject_GetBuffer(origins, &call->origins, PyBUF_C_CONTIGUOUS) < 0)
        return false;
    if (call->array.ndim > MAX_RANK || (call->array.ndim && !call->array.strides))
        return refuse("the array must be a NumPy array");
    job->array = call->array.buf;
    job->rank = call->array.ndim;
    job->itemsize = call->array.itemsize;
    job->shuffled = shuffled && job->itemsize > 1;
    for (int d = 0; d < job->rank; d++) {
        job->shape[d] = call->array.shape[d];
        job->strides[d] = call->array.strides[d];
    }
    if (call->origins.ndim != 2 || call->origins.itemsize != sizeof(int64_t) ||
        call->origins.shape[1] != job->rank)
        return refuse("origins must be int64, with a row for each chunk and a column for each axis");
    call->count = call->origins.shape[0];
    if (!read_chunk_shape(call, chunk_shape))
        return false;
    call->chunks = PyMem_Calloc((size_t)call->count, sizeof *call->chunks);
    return call->chunks || PyErr_NoMemory();
}

static bool borrow_chunks(Call *call, PyObject *chunks)
{
    if (!borrow_pieces(&call->pieces, chunks))
        return false;
    if (call->pieces.count != call->count)
        return refuse("there must be one origin for each chunk");
    for (Py_ssize_t i = 0; i < call->count; i++) {
        if (call->pieces.each[i].nbytes != call->chunk_nbytes)
            return refuse("a chunk's size does not match its shape");
        call->chunks[i] = call->pieces.each[i].start;
    }
    return true;
}

static bool divide_staging(Call *call, const Py_buffer *staging, const Py_buffer *fill)
{
    if (fill->len != call->job.itemsize)
        return refuse("fill must be one item");
    if (call->chunk_nbytes && staging->len / call->chunk_nbytes < call->count)
        return refuse("staging is too small for the chunks");
    call->job.fill = fill->buf;
    for (Py_ssize_t i = 0; i < call->count; i++)
        call->chunks[i] = (byte *)staging->buf + i * call->chunk_nbytes;
    return true;
}

static PyObject *scatter(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *chunks, *chunk_shape, *origins, *out;
    int shuffled;
    if (!PyArg_ParseTuple(args, "OO!OOp", &chunks, &PyTuple_Type, &chunk_shape, &origins, &out,
                          &shuffled))
        return NULL;
    Call call = {0};
    bool ready = begin_call(&call, out, PyBUF_WRITABLE, chunk_shape, origins, shuffled) &&
                 borrow_chunks(&call, chunks);
    return end_call(&call, ready);
}

static PyObject *gather(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *source, *chunk_shape, *origins;
    Py_buffer staging, fill;
    int shuffled;
    if (!PyArg_ParseTuple(args, "OO!Ow*py*", &source, &PyTuple_Type, &chunk_shape, &origins,
                          &staging, &shuffled, &fill))
        return NULL;
    Call call = {0};
    bool ready = begin_call(&call, source, 0, chunk_shape, origins, shuffled) &&
                 divide_staging(&call, &staging, &fill);
    PyObject *result = end_call(&call, ready);
    PyBuffer_Release(&staging);
    PyBuffer_Release(&fill);
    return result;
}

static PyObject *reorder(PyObject *args, bool pack)
{
    Py_buffer data, out;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y*w*n", &data, &out, &size))
        return NULL;
    bool ready = (data.len == out.len && size > 0) ||
                 refuse("the buffers must be of one size, and an item at least a byte");
    if (ready && data.len) {
        byte *planes = pack ? out.buf : data.buf, *items = pack ? data.buf : out.buf;
        Py_ssize_t count = data.len / size, body = count * size;
        PyThreadState *state = release_gil((double)data.len);
        transpose(pack, planes, count, items, count, size);
        move(pack, planes + body, items + body, (size_t)(data.len - body));
        regain_gil(state);
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    return ready ? Py_NewRef(Py_None) : NULL;
}

static PyObject *shuffle(PyObject *Py_UNUSED(module), PyObject *args)
{
    return reorder(args, true);
}

static PyObject *unshuffle(PyObject *Py_UNUSED(module), PyObject *args)
{
    return reorder(args, false);
}

static PyMethodDef methods[] = {
    {"scatter", scatter, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"shuffle", shuffle, METH_VARARGS, NULL},
    {"unshuffle", unshuffle, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "chunkwright.codecs._kernel",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModuleDef_Init(&definition); }
