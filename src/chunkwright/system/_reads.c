/* Many short reads of one file. In Python, each would cost more than the system call itself. */
#include <Python.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

/* It stops at a run that fails or comes short, and gives the number that were read whole. */
static PyObject *read_runs(PyObject *Py_UNUSED(module), PyObject *args)
{
    int descriptor;
    long long offset;
    Py_buffer starts, out;
    if (!PyArg_ParseTuple(args, "iLy*w*", &descriptor, &offset, &starts, &out))
        return NULL;
    Py_ssize_t count = starts.len / (Py_ssize_t)sizeof(int64_t), done = 0;
    Py_ssize_t nbytes = count ? out.len / count : 0;
    Py_BEGIN_ALLOW_THREADS
    for (; done < count; done++) {
        uint64_t start;
        memcpy(&start, (char *)starts.buf + (size_t)done * sizeof start, sizeof start);
        off_t at = (off_t)((uint64_t)offset + start);
        if (pread(descriptor, (char *)out.buf + done * nbytes, (size_t)nbytes, at) != nbytes)
            break;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&starts);
    PyBuffer_Release(&out);
    return PyLong_FromSsize_t(done);
}

static PyMethodDef methods[] = {
    {"read_runs", read_runs, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "chunkwright.system._reads",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__reads(void) { return PyModuleDef_Init(&definition); }
