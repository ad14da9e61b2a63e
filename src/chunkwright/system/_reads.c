/* Many short reads. In Python, each would take the GIL, and cost more than the call itself. */
#include <Python.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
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

/* One read into new bytes. All zeros is a valid state to release. */
typedef struct {
    PyObject *name, *content;
    const char *path;
    char *room;
    long long offset, nbytes; /* nbytes is -1 once the read is left to the caller */
} Read;

static bool make_room(Read *reads, Py_ssize_t count)
{
    for (Read *read = reads; read < reads + count; read++) {
        if (read->nbytes < 0 || read->nbytes > INT_MAX) {
            read->nbytes = -1; /* One call would not read it all. */
            continue;
        }
        if (!(read->content = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)read->nbytes)))
            return false;
        read->room = PyBytes_AsString(read->content);
    }
    return true;
}

static void fill(Read *read, int descriptor)
{
    if (read->nbytes >= 0 &&
        pread(descriptor, read->room, (size_t)read->nbytes, (off_t)read->offset) != read->nbytes)
        read->nbytes = -1;
}

/* Free the reads. If they were `done`, list their bytes, with None for those that were left. */
static PyObject *finish(Read *reads, Py_ssize_t count, bool done)
{
    PyObject *contents = done ? PyList_New(count) : NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *content = reads[i].nbytes < 0 ? Py_None : reads[i].content;
        if (contents)
            PyList_SetItem(contents, i, Py_NewRef(content));
        Py_XDECREF(reads[i].name);
        Py_XDECREF(reads[i].content);
    }
    PyMem_Free(reads);
    return contents;
}

/* The bytes of each range, or None for one that fails or does not lie before `end`. */
static PyObject *read_ranges(PyObject *Py_UNUSED(module), PyObject *args)
{
    int descriptor;
    PyObject *ranges;
    long long end;
    if (!PyArg_ParseTuple(args, "iO!L", &descriptor, &PyTuple_Type, &ranges, &end))
        return NULL;
    Py_ssize_t count = PyTuple_Size(ranges);
    Read *reads = PyMem_Calloc((size_t)count, sizeof *reads);
    if (!reads)
        return PyErr_NoMemory();
    for (Read *read = reads; read < reads + count; read++) {
        PyObject *range = PyTuple_GetItem(ranges, read - reads);
        if (!PyArg_Parse(range, "(LL)", &read->offset, &read->nbytes) || read->offset < 0 ||
            read->offset > end || read->nbytes > end - read->offset)
            read->nbytes = -1;
        PyErr_Clear(); /* A number too large for C is the caller's too. */
    }
    if (!make_room(reads, count))
        return finish(reads, count, false);
    Py_BEGIN_ALLOW_THREADS
    for (Read *read = reads; read < reads + count; read++)
        fill(read, descriptor);
    Py_END_ALLOW_THREADS
    return finish(reads, count, true);
}

static void fill_from_file(Read *read)
{
    struct stat status;
    /* A named pipe may have taken the name, and must not hang us. */
    int descriptor = open(read->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0 || fstat(descriptor, &status) || !S_ISREG(status.st_mode) ||
        status.st_size != read->nbytes)
        read->nbytes = -1;
    fill(read, descriptor);
    if (descriptor >= 0)
        close(descriptor);
}

/* The bytes of each file, or None for one that is absent, odd, too large or unreadable.
 * Sizes are found by name, so that only one descriptor is open at a time.
 */
static PyObject *read_files(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *paths;
    long long most_nbytes;
    if (!PyArg_ParseTuple(args, "O!L", &PyTuple_Type, &paths, &most_nbytes))
        return NULL;
    Py_ssize_t count = PyTuple_Size(paths);
    Read *reads = PyMem_Calloc((size_t)count, sizeof *reads);
    if (!reads)
        return PyErr_NoMemory();
    for (Read *read = reads; read < reads + count; read++) {
        if (!PyUnicode_FSConverter(PyTuple_GetItem(paths, read - reads), &read->name))
            return finish(reads, count, false);
        read->path = PyBytes_AsString(read->name);
    }
    Py_BEGIN_ALLOW_THREADS
    for (Read *read = reads; read < reads + count; read++) {
        struct stat status;
        bool fit = !stat(read->path, &status) && S_ISREG(status.st_mode) &&
                   status.st_size <= most_nbytes;
        read->nbytes = fit ? status.st_size : -1;
    }
    Py_END_ALLOW_THREADS
    if (!make_room(reads, count))
        return finish(reads, count, false);
    Py_BEGIN_ALLOW_THREADS
    for (Read *read = reads; read < reads + count; read++)
        if (read->nbytes >= 0)
            fill_from_file(read);
    Py_END_ALLOW_THREADS
    return finish(reads, count, true);
}

static PyMethodDef methods[] = {
    {"read_files", read_files, METH_VARARGS, NULL},
    {"read_ranges", read_ranges, METH_VARARGS, NULL},
    {"read_runs", read_runs, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "chunkwright.system._reads",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__reads(void) { return PyModuleDef_Init(&definition); }
