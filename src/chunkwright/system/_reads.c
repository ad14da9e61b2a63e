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

typedef struct {
    PyObject *name, *content;
    const char *path;
    char *room;
    Py_ssize_t nbytes; /* -1 once the file is left to the caller */
} File;

static bool read_whole(const File *file)
{
    struct stat status;
    /* A named pipe may have taken the name, and must not hang us. */
    int descriptor = open(file->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0)
        return false;
    bool whole = !fstat(descriptor, &status) && S_ISREG(status.st_mode) &&
                 status.st_size == file->nbytes &&
                 pread(descriptor, file->room, (size_t)file->nbytes, 0) == file->nbytes;
    close(descriptor);
    return whole;
}

/* Sizes are found by name, so that only one descriptor is open at a time. */
static PyObject *read_each(PyObject *paths, File *files, Py_ssize_t count, Py_ssize_t most_nbytes)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyUnicode_FSConverter(PyTuple_GetItem(paths, i), &files[i].name))
            return NULL;
        files[i].path = PyBytes_AsString(files[i].name);
    }
    Py_BEGIN_ALLOW_THREADS
    for (File *file = files; file < files + count; file++) {
        struct stat status;
        bool fit = !stat(file->path, &status) && S_ISREG(status.st_mode) &&
                   status.st_size <= most_nbytes;
        file->nbytes = fit ? (Py_ssize_t)status.st_size : -1;
    }
    Py_END_ALLOW_THREADS
    for (File *file = files; file < files + count; file++) {
        if (file->nbytes < 0)
            continue;
        if (!(file->content = PyBytes_FromStringAndSize(NULL, file->nbytes)))
            return NULL;
        file->room = PyBytes_AsString(file->content);
    }
    Py_BEGIN_ALLOW_THREADS
    for (File *file = files; file < files + count; file++)
        if (file->nbytes >= 0 && !read_whole(file))
            file->nbytes = -1;
    Py_END_ALLOW_THREADS
    PyObject *contents = PyList_New(count);
    for (Py_ssize_t i = 0; contents && i < count; i++)
        PyList_SetItem(contents, i, Py_NewRef(files[i].nbytes < 0 ? Py_None : files[i].content));
    return contents;
}

/* The bytes of each file, or None for one that is absent, odd, too large or unreadable. */
static PyObject *read_files(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *paths;
    Py_ssize_t most_nbytes;
    if (!PyArg_ParseTuple(args, "O!n", &PyTuple_Type, &paths, &most_nbytes))
        return NULL;
    Py_ssize_t count = PyTuple_Size(paths);
    File *files = PyMem_Calloc((size_t)count, sizeof *files);
    if (!files)
        return PyErr_NoMemory();
    PyObject *contents = read_each(paths, files, count, most_nbytes);
    for (File *file = files; file < files + count; file++) {
        Py_XDECREF(file->name);
        Py_XDECREF(file->content);
    }
    PyMem_Free(files);
    return contents;
}

static PyMethodDef methods[] = {
    {"read_files", read_files, METH_VARARGS, NULL},
    {"read_runs", read_runs, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "chunkwright.system._reads",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__reads(void) { return PyModuleDef_Init(&definition); }
