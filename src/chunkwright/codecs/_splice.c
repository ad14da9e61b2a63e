/* Deflate a batch of chunks, each as segments that have encoders of their own, without the GIL.
 *
 * The encoders belong to libraries that are loaded already. Their functions come as addresses, so
 * this links to nothing. splicing.py documents the call, and has its twin.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "_pieces.h"

typedef unsigned char byte;

enum {
    MOST_CHUNK_NBYTES = 1 << 30, /* ISA-L and LZ4 count in 32 bits. */
    STORED_NBYTES = 0xFFFF,
    PROBED_BYTES = 2048,
    LEAST_PROBED_NBYTES = 256,
    ISAL_SYNC_FLUSH = 1,
    ISAL_LEVEL_1_TABLES = 20 << 10, /* The rest of a level's buffer holds one block's tokens. */
    ISAL_LEVEL_2_TABLES = 68 << 10,
    ISAL_TOKEN_NBYTES = 4,
    MOST_BLOCK_TOKENS = 16 << 10,
};

/* The public start of `struct isal_zstream` in ISA-L 2, and three times the room of the rest. */
typedef struct {
    const byte *next_in;
    uint32_t avail_in, total_in;
    byte *next_out;
    uint32_t avail_out, total_out;
    void *hufftables;
    uint32_t level, level_buf_size;
    byte *level_buf;
    uint16_t end_of_stream, flush, gzip_flag, hist_bits;
    _Alignas(16) byte internal_state[256 << 10];
} IsalStream;

typedef struct {
    IsalStream stream;
    byte level_buf[ISAL_LEVEL_2_TABLES + ISAL_TOKEN_NBYTES * MOST_BLOCK_TOKENS];
} Isal;

typedef struct {
    void (*isal_deflate_init)(IsalStream *);
    int (*isal_deflate)(IsalStream *);
    void *(*alloc_compressor)(int level);
    size_t (*deflate_compress)(void *, const void *in, size_t nbytes, void *out, size_t room);
    void (*free_compressor)(void *);
    uint32_t (*adler32)(uint32_t, const void *, size_t);
    uint32_t (*crc32)(uint32_t, const void *, size_t);
    int (*lz4_compress)(const byte *in, byte *out, int nbytes, int room);
} Libraries;

typedef struct {
    double stop;        /* in planes */
    double noise_share; /* Store the segment if it would keep this share of its size. 0 is never. */
    double most_equal;  /* the chance that two bytes of such a segment are equal */
    short level;
    short window_bits; /* 0 for libdeflate */
    unsigned block_tokens;
} Segment;

typedef struct {
    Libraries call;
    const Segment *segments;
    size_t segment_count, planes;
    int gzip;
    Isal *isal;
    void *compressor;
    byte *out, *end;
} Job;

static size_t room(const Job *job) { return (size_t)(job->end - job->out); }

static bool put(Job *job, const void *data, size_t nbytes)
{
    if (nbytes > room(job))
        return false;
    memcpy(job->out, data, nbytes);
    job->out += nbytes;
    return true;
}

static bool is_noise(const Job *job, const Segment *segment, const byte *data, size_t nbytes)
{
    if (!segment->noise_share || nbytes < LEAST_PROBED_NBYTES || nbytes > room(job))
        return false;
    uint32_t counts[256] = {0};
    double total = 0;
    uint64_t equal_pairs = 0;
    for (size_t at = 0, step = nbytes / PROBED_BYTES | 1; at < nbytes; at += step, total++)
        equal_pairs += counts[data[at]]++;
    if (2 * (double)equal_pairs > total * (total - 1) * segment->most_equal)
        return false;
    return !job->call.lz4_compress(data, job->out, (int)nbytes,
                                   (int)(segment->noise_share * (double)nbytes));
}

static bool put_stored(Job *job, const byte *data, size_t nbytes, bool last)
{
    for (size_t n; (n = nbytes < STORED_NBYTES ? nbytes : STORED_NBYTES); data += n, nbytes -= n) {
        byte header[] = {last && n == nbytes, (byte)n, (byte)(n >> 8), (byte)~n, (byte)(~n >> 8)};
        if (!put(job, header, sizeof header) || !put(job, data, n))
            return false;
    }
    return true;
}

static bool put_isal(Job *job, const Segment *segment, const byte *data, size_t nbytes, bool last)
{
    IsalStream *stream = &job->isal->stream;
    job->call.isal_deflate_init(stream);
    stream->next_in = data;
    stream->avail_in = (uint32_t)nbytes;
    stream->next_out = job->out;
    stream->avail_out = room(job) < INT32_MAX ? (uint32_t)room(job) : INT32_MAX;
    stream->level = (uint32_t)segment->level;
    stream->level_buf = job->isal->level_buf;
    stream->level_buf_size = (segment->level == 1 ? ISAL_LEVEL_1_TABLES : ISAL_LEVEL_2_TABLES) +
                             ISAL_TOKEN_NBYTES * Py_MIN(segment->block_tokens, MOST_BLOCK_TOKENS);
    stream->hist_bits = (uint16_t)segment->window_bits;
    stream->end_of_stream = last;
    stream->flush = last ? 0 : ISAL_SYNC_FLUSH;
    /* It returns when it has finished, or else when the room has run out. */
    if (job->call.isal_deflate(stream) || stream->avail_in || stream->avail_out < 64)
        return false;
    job->out = stream->next_out;
    return true;
}

static bool put_segment(Job *job, const Segment *segment, const byte *data, size_t nbytes,
                        bool last)
{
    if (is_noise(job, segment, data, nbytes))
        return put_stored(job, data, nbytes, last);
    if (segment->window_bits)
        return put_isal(job, segment, data, nbytes, last);
    if (last && !job->compressor)
        job->compressor = job->call.alloc_compressor(segment->level);
    if (!last || !job->compressor)
        return false;
    size_t made = job->call.deflate_compress(job->compressor, data, nbytes, job->out, room(job));
    job->out += made;
    return made > 0;
}

static bool put_word(Job *job, uint32_t word, bool big_endian)
{
    byte bytes[4];
    for (int i = 0; i < 4; i++)
        bytes[big_endian ? 3 - i : i] = (byte)(word >> 8 * i);
    return put(job, bytes, sizeof bytes);
}

static bool put_chunk(Job *job, const byte *data, size_t nbytes)
{
    if (!(job->gzip ? put(job, "\x1f\x8b\x08\0\0\0\0\0\0\xff", 10) : put(job, "\x78\x5e", 2)))
        return false;
    double plane_nbytes = (double)(nbytes / job->planes);
    for (size_t i = 0, start = 0; i < job->segment_count; i++) {
        bool last = i + 1 == job->segment_count;
        double stop = last ? (double)nbytes : job->segments[i].stop * plane_nbytes;
        if (!(stop >= (double)start && stop <= (double)nbytes))
            return false;
        if ((last || (size_t)stop > start) &&
            !put_segment(job, &job->segments[i], data + start, (size_t)stop - start, last))
            return false;
        start = (size_t)stop;
    }
    if (!job->gzip)
        return put_word(job, job->call.adler32(1, data, nbytes), true);
    return put_word(job, job->call.crc32(0, data, nbytes), false) &&
           put_word(job, (uint32_t)nbytes, false);
}

/* Lay the chunks' streams end to end, and note the offset and length of each in a row of `places`. */
static bool put_chunks(Job *job, const Pieces *chunks, const Py_buffer *out, byte *places)
{
    job->out = out->buf;
    job->end = job->out + out->len;
    for (Py_ssize_t i = 0; i < chunks->count; i++) {
        Piece chunk = chunks->each[i];
        byte *start = job->out;
        if (chunk.nbytes > MOST_CHUNK_NBYTES || !put_chunk(job, chunk.start, (size_t)chunk.nbytes))
            return false;
        Place place = {0, start - (byte *)out->buf, job->out - start};
        memcpy(places + (size_t)i * sizeof place, &place, sizeof place);
    }
    return true;
}

/* Whether this loop could make the streams. */
static PyObject *deflate_all(PyObject *Py_UNUSED(module), PyObject *args)
{
    Job job = {0};
    const char *functions, *segments;
    Py_ssize_t functions_nbytes, segments_nbytes, planes;
    Py_buffer out, places;
    PyObject *sequence;
    if (!PyArg_ParseTuple(args, "y#y#npOw*w*", &functions, &functions_nbytes, &segments,
                          &segments_nbytes, &planes, &job.gzip, &sequence, &out, &places))
        return NULL;
    job.segment_count = (size_t)segments_nbytes / sizeof(Segment);
    Segment *aligned = PyMem_Malloc((size_t)segments_nbytes);
    job.isal = PyMem_Malloc(sizeof *job.isal);
    Pieces chunks = {0};
    bool made = false;
    if (!aligned || !job.isal) {
        PyErr_NoMemory();
    } else if (functions_nbytes != sizeof job.call || !job.segment_count || planes < 1) {
        refuse("the functions or the recipe are incomplete");
    } else if (borrow_pieces(&chunks, sequence) &&
               (places.len / (Py_ssize_t)sizeof(Place) == chunks.count ||
                refuse("there must be one place for each chunk"))) {
        memcpy(&job.call, functions, sizeof job.call);
        job.segments = memcpy(aligned, segments, (size_t)segments_nbytes);
        job.planes = (size_t)planes;
        Py_BEGIN_ALLOW_THREADS
        made = put_chunks(&job, &chunks, &out, places.buf);
        Py_END_ALLOW_THREADS
    }
    if (job.compressor)
        job.call.free_compressor(job.compressor);
    release_pieces(&chunks);
    PyMem_Free(job.isal);
    PyMem_Free(aligned);
    PyBuffer_Release(&places);
    PyBuffer_Release(&out);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(made);
}

static PyMethodDef methods[] = {
    {"deflate_all", deflate_all, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "chunkwright.codecs._splice",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__splice(void) { return PyModuleDef_Init(&definition); }
