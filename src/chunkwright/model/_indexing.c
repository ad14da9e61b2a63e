/* The reading of a plain index, which in Python is a third of a small read.
 * indexing.py documents the call, and has its twin.
 */
#include <Python.h>
#include <stdbool.h>

enum { MAX_RANK = 64 };

static PyObject *numpy_integer;

static PyObject *tuple_of(const Py_ssize_t *numbers, Py_ssize_t count)
{
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromSsize_t(numbers[i]);
        if (!number || PyTuple_SetItem(tuple, i, number) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

static Py_ssize_t length_of(PyObject *shape, Py_ssize_t axis)
{
    return PyNumber_AsSsize_t(PyTuple_GetItem(shape, axis), PyExc_OverflowError);
}

/* An index that is wrong is left to the full parser, which words the error. */
static PyObject *decline(void)
{
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_TypeError) &&
        !PyErr_ExceptionMatches(PyExc_ValueError) && !PyErr_ExceptionMatches(PyExc_OverflowError))
        return NULL;
    PyErr_Clear();
    Py_RETURN_NONE;
}

/* How many cells a term picks from `start` on. 0 if none, or if the term is not plain. */
static Py_ssize_t cells_of(PyObject *term, Py_ssize_t length, Py_ssize_t *start)
{
    if (PySlice_Check(term)) {
        Py_ssize_t stop, step;
        if (PySlice_Unpack(term, start, &stop, &step) < 0 || step != 1)
            return 0;
        return PySlice_AdjustIndices(length, start, &stop, step);
    }
    if (!PyLong_CheckExact(term) && !PyObject_TypeCheck(term, (PyTypeObject *)numpy_integer))
        return 0;
    if ((*start = PyNumber_AsSsize_t(term, PyExc_OverflowError)) < 0)
        *start += length;
    return !PyErr_Occurred() && 0 <= *start && *start < length;
}

static PyObject *plain_index(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs)
{
    if (nargs != 3 || !PyTuple_Check(args[1]) || !PyTuple_Check(args[2]) ||
        PyTuple_Size(args[1]) != PyTuple_Size(args[2])) {
        PyErr_SetString(PyExc_TypeError, "it takes a key, and two tuples of one length");
        return NULL;
    }
    PyObject *key = args[0];
    bool several = PyTuple_CheckExact(key), within = true;
    Py_ssize_t rank = PyTuple_Size(args[1]), given = several ? PyTuple_Size(key) : 1;
    Py_ssize_t start[MAX_RANK], lengths[MAX_RANK], kept[MAX_RANK], coord[MAX_RANK];
    Py_ssize_t origin[MAX_RANK], kept_rank = 0, before = 0;
    if (rank > MAX_RANK || given > rank)
        Py_RETURN_NONE;
    while (before < given && (several ? PyTuple_GetItem(key, before) : key) != Py_Ellipsis)
        before++;
    Py_ssize_t after = before < given ? given - before - 1 : 0;
    for (Py_ssize_t d = 0; d < rank; d++) {
        Py_ssize_t length = length_of(args[1], d);
        Py_ssize_t step = length > 0 ? length_of(args[2], d) : 0;
        if (step <= 0)
            return decline();
        PyObject *term = NULL;
        if (d < before || d >= rank - after)
            term = several ? PyTuple_GetItem(key, d < before ? d : d - rank + given) : key;
        start[d] = 0;
        if (!(lengths[d] = term ? cells_of(term, length, &start[d]) : length))
            return decline();
        if (!term || PySlice_Check(term))
            kept[kept_rank++] = lengths[d];
        coord[d] = start[d] / step;
        origin[d] = -(start[d] % step);
        within &= lengths[d] <= step + origin[d];
    }
    return Py_BuildValue("NNNNN", tuple_of(start, rank), tuple_of(lengths, rank),
                         tuple_of(kept, kept_rank),
                         within ? tuple_of(coord, rank) : Py_NewRef(Py_None),
                         tuple_of(origin, rank));
}

static int prepare(PyObject *Py_UNUSED(module))
{
    PyObject *numpy = PyImport_ImportModule("numpy");
    numpy_integer = numpy ? PyObject_GetAttrString(numpy, "integer") : NULL;
    Py_XDECREF(numpy);
    return numpy_integer ? 0 : -1;
}

static PyMethodDef methods[] = {
    {"plain_index", (PyCFunction)(void (*)(void))plain_index, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {{Py_mod_exec, prepare}, {0, NULL}};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "chunkwright.model._indexing",
    .m_methods = methods,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__indexing(void) { return PyModuleDef_Init(&definition); }
