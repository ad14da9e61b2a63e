/* Borrow the bytes of a sequence of buffers. Those of a `Pieces` come with no object for each. */
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* All zeros is a valid state to release. */
typedef struct {
    Py_ssize_t count, lent;
    uint8_t **starts;
    Py_ssize_t *sizes;
    Py_buffer *views;
} Pieces;

static bool refuse(const char *reason)
{
    PyErr_SetString(PyExc_ValueError, reason);
    return false;
}

/* It uses up the reference to `object`, which is NULL after an error. */
static bool lend(Pieces *pieces, PyObject *object)
{
    bool lent = object && !PyObject_GetBuffer(object, &pieces->views[pieces->lent], PyBUF_SIMPLE);
    Py_XDECREF(object);
    pieces->lent += lent;
    return lent;
}

static bool borrow_ranges(Pieces *pieces, PyObject *sequence)
{
    if (!lend(pieces, PyObject_GetAttrString(sequence, "data")) ||
        !lend(pieces, PyObject_GetAttrString(sequence, "ranges")))
        return false;
    const Py_buffer *data = &pieces->views[0], *ranges = &pieces->views[1];
    int64_t range[2];
    if (ranges->len / (Py_ssize_t)sizeof range != pieces->count)
        return refuse("there must be one range for each piece");
    for (Py_ssize_t i = 0; i < pieces->count; i++) {
        memcpy(range, (char *)ranges->buf + (size_t)i * sizeof range, sizeof range);
        if (range[0] < 0 || range[1] < 0 || range[0] > data->len - range[1])
            return refuse("a piece lies outside its buffer");
        pieces->starts[i] = (uint8_t *)data->buf + range[0];
        pieces->sizes[i] = (Py_ssize_t)range[1];
    }
    return true;
}

static bool borrow_pieces(Pieces *pieces, PyObject *sequence)
{
    if ((pieces->count = PySequence_Size(sequence)) < 0)
        return false;
    size_t count = (size_t)pieces->count;
    bool ranged = !PyList_Check(sequence) && !PyTuple_Check(sequence) &&
                  PyObject_HasAttrString(sequence, "ranges");
    pieces->starts = PyMem_Calloc(count, sizeof *pieces->starts);
    pieces->sizes = PyMem_Calloc(count, sizeof *pieces->sizes);
    pieces->views = PyMem_Calloc(ranged ? 2 : count, sizeof *pieces->views);
    if (!pieces->starts || !pieces->sizes || !pieces->views)
        return PyErr_NoMemory();
    if (ranged)
        return borrow_ranges(pieces, sequence);
    for (Py_ssize_t i = 0; i < pieces->count; i++) {
        if (!lend(pieces, PySequence_GetItem(sequence, i)))
            return false;
        pieces->starts[i] = pieces->views[i].buf;
        pieces->sizes[i] = pieces->views[i].len;
    }
    return true;
}

static void release_pieces(Pieces *pieces)
{
    while (pieces->lent)
        PyBuffer_Release(&pieces->views[--pieces->lent]);
    PyMem_Free(pieces->views);
    PyMem_Free(pieces->sizes);
    PyMem_Free(pieces->starts);
}
