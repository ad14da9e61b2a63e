/* Borrow the bytes of a sequence of buffers. Those of a `Pieces` come with no object for each. */
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    uint8_t *start;
    Py_ssize_t nbytes;
} Piece;

/* A row of `Pieces.places`. */
typedef struct {
    int64_t buffer, offset, nbytes;
} Place;

/* All zeros is a valid state to release. */
typedef struct {
    Py_ssize_t count, lent;
    Piece *each;
    Py_buffer *views, places;
} Pieces;

static bool refuse(const char *reason)
{
    PyErr_SetString(PyExc_ValueError, reason);
    return false;
}

/* It uses up the reference to `object`, which is NULL after an error. */
static bool lend(PyObject *object, Py_buffer *view)
{
    bool lent = object && PyObject_GetBuffer(object, view, PyBUF_SIMPLE) == 0;
    Py_XDECREF(object);
    return lent;
}

static bool borrow_buffers(Pieces *pieces, PyObject *buffers)
{
    Py_ssize_t count = buffers ? PySequence_Size(buffers) : -1;
    if (count >= 0 && !(pieces->views = PyMem_Calloc((size_t)count, sizeof *pieces->views)))
        return PyErr_NoMemory();
    while (pieces->lent < count &&
           lend(PySequence_GetItem(buffers, pieces->lent), &pieces->views[pieces->lent]))
        pieces->lent++;
    return pieces->lent == count;
}

static bool borrow_pieces(Pieces *pieces, PyObject *sequence)
{
    bool placed = !PyList_Check(sequence) && !PyTuple_Check(sequence) &&
                  PyObject_HasAttrString(sequence, "places");
    PyObject *buffers = placed ? PyObject_GetAttrString(sequence, "buffers") : Py_NewRef(sequence);
    bool borrowed = borrow_buffers(pieces, buffers);
    Py_XDECREF(buffers);
    if (!borrowed || (placed && !lend(PyObject_GetAttrString(sequence, "places"), &pieces->places)))
        return false;
    Place place;
    pieces->count = placed ? pieces->places.len / (Py_ssize_t)sizeof place : pieces->lent;
    if (!(pieces->each = PyMem_Calloc((size_t)pieces->count, sizeof *pieces->each)))
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < pieces->count; i++) {
        if (placed)
            memcpy(&place, (char *)pieces->places.buf + (size_t)i * sizeof place, sizeof place);
        else
            place.buffer = i, place.offset = 0, place.nbytes = pieces->views[i].len;
        if (place.buffer < 0 || place.buffer >= pieces->lent || place.offset < 0 ||
            place.nbytes < 0 || place.offset > pieces->views[place.buffer].len - place.nbytes)
            return refuse("a piece lies outside its buffer");
        pieces->each[i].start = (uint8_t *)pieces->views[place.buffer].buf + place.offset;
        pieces->each[i].nbytes = (Py_ssize_t)place.nbytes;
    }
    return true;
}

static void release_pieces(Pieces *pieces)
{
    while (pieces->lent)
        PyBuffer_Release(&pieces->views[--pieces->lent]);
    PyBuffer_Release(&pieces->places);
    PyMem_Free(pieces->views);
    PyMem_Free(pieces->each);
}
