/* Copies between a batch of row-major chunks and a strided array. Nothing here knows Python.
 *
 * Chunks whose overlaps with the array have one shape form a run. A run is copied a tile of rows
 * at a time, across all its chunks: neighbours share cache lines and pages of the array, and so
 * each of those is fetched once, however short the rows are.
 */
#include "_transpose.h"

enum {
    MAX_RANK = 64,
    RUN_CHUNKS = 64,
    TILE_ROWS = 32,
    SCRATCH_NBYTES = 16384,
    SHORT_ROW_NBYTES = 512,
    CACHE_LINE = 64,
};

typedef struct {
    int rank;
    bool shuffled;
    ptrdiff_t itemsize;
    ptrdiff_t chunk_items, chunk_shape[MAX_RANK];
    byte *array;
    ptrdiff_t shape[MAX_RANK], strides[MAX_RANK];
    const byte *fill; /* one item, when packing */
} Job;

typedef struct {
    ptrdiff_t length;
    ptrdiff_t step;   /* in a chunk, in items */
    ptrdiff_t stride; /* in the array, in bytes */
} Axis;

typedef struct {
    int count;
    ptrdiff_t extent[MAX_RANK];
    byte *in_chunk[RUN_CHUNKS], *in_array[RUN_CHUNKS]; /* the first cell of each overlap */
} Run;

typedef struct {
    int rows;
    ptrdiff_t steps[TILE_ROWS], strides[TILE_ROWS]; /* from the first cell to each row */
} Tile;

/* Counts through the rows of an overlap. Axes are innermost first, and axes[0] is the row. */
typedef struct {
    int rank;
    bool done;
    Axis axes[MAX_RANK + 1];
    ptrdiff_t index[MAX_RANK + 1], step, stride;
} Rows;

INLINE ptrdiff_t least(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
INLINE ptrdiff_t magnitude(ptrdiff_t a) { return a < 0 ? -a : a; }

/* The bytes from one item of a chunk to the next. */
INLINE ptrdiff_t pitch(const Job *job) { return job->shuffled ? 1 : job->itemsize; }

/* Drop axes of one cell, and merge those that follow on from each other on both sides. */
static void start_rows(Rows *rows, const Job *job, const ptrdiff_t *extent)
{
    Axis *last = rows->axes;
    ptrdiff_t step = 1;
    *last = (Axis){1, 1, job->itemsize};
    for (int d = job->rank - 1; d >= 0; step *= job->chunk_shape[d--]) {
        Axis axis = {extent[d], step, job->strides[d]};
        if (axis.length == 1)
            continue;
        if (last->length == 1 && step == 1)
            *last = axis;
        else if (step == last->step * last->length && axis.stride == last->stride * last->length)
            last->length *= axis.length;
        else
            *++last = axis;
    }
    rows->rank = (int)(last - rows->axes) + 1;
    rows->done = false;
    rows->step = rows->stride = 0;
    memset(rows->index, 0, (size_t)rows->rank * sizeof *rows->index);
}

static void next_tile(Rows *rows, Tile *tile)
{
    ptrdiff_t step = rows->step, stride = rows->stride;
    int count = 0;
    for (; count < TILE_ROWS && !rows->done; count++) {
        tile->steps[count] = step;
        tile->strides[count] = stride;
        int d = 1;
        for (; d < rows->rank && ++rows->index[d] == rows->axes[d].length; d++) {
            step -= rows->axes[d].step * (rows->axes[d].length - 1);
            stride -= rows->axes[d].stride * (rows->axes[d].length - 1);
            rows->index[d] = 0;
        }
        if (d == rows->rank) {
            rows->done = true;
        } else {
            step += rows->axes[d].step;
            stride += rows->axes[d].stride;
        }
    }
    tile->rows = count;
    rows->step = step;
    rows->stride = stride;
}

/* A call to memcpy would cost more than a short row does. */
INLINE void move_short(bool pack, byte *a, byte *b, ptrdiff_t nbytes)
{
#define BOTH_ENDS(n) (move(pack, a, b, n), move(pack, a + nbytes - n, b + nbytes - n, n))
    if (nbytes > 64) move(pack, a, b, (size_t)nbytes);
    else if (nbytes > 32) BOTH_ENDS(32);
    else if (nbytes > 16) BOTH_ENDS(16);
    else if (nbytes > 8) BOTH_ENDS(8);
    else if (nbytes > 4) BOTH_ENDS(4);
    else if (nbytes > 1) BOTH_ENDS(2);
    else move(pack, a, b, 1);
#undef BOTH_ENDS
}

/* Item by item, along whichever way is closer together in the array. */
INLINE void move_items(bool pack, byte *plain, const ptrdiff_t *steps, byte *array,
                       const Tile *tile, Axis row, ptrdiff_t size)
{
    if (tile->rows > 1 && magnitude(tile->strides[1] - tile->strides[0]) < magnitude(row.stride)) {
        for (ptrdiff_t i = 0; i < row.length; i++, plain += size)
            for (int r = 0, rows = tile->rows; r < rows; r++)
                move_short(pack, plain + steps[r] * size,
                           array + (tile->strides[r] + i * row.stride), size);
        return;
    }
    for (int r = 0; r < tile->rows; r++) {
        byte *a = plain + steps[r] * size, *b = array + tile->strides[r];
        for (ptrdiff_t i = 0; i < row.length; i++)
            move_short(pack, a + i * size, b + i * row.stride, size);
    }
}

/* Between the array and rows of unshuffled items, which start `steps` items into `plain`. */
INLINE void move_rows(bool pack, byte *plain, const ptrdiff_t *steps, byte *array,
                      const Tile *tile, Axis row, ptrdiff_t size)
{
    if (row.stride == size) {
        for (int r = 0, rows = tile->rows; r < rows; r++)
            move_short(pack, plain + steps[r] * size, array + tile->strides[r], row.length * size);
        return;
    }
    switch (size) {
    case 1: move_items(pack, plain, steps, array, tile, row, 1); break;
    case 2: move_items(pack, plain, steps, array, tile, row, 2); break;
    case 4: move_items(pack, plain, steps, array, tile, row, 4); break;
    case 8: move_items(pack, plain, steps, array, tile, row, 8); break;
    default: move_items(pack, plain, steps, array, tile, row, size);
    }
}

/* Rows too short or too scattered for vectors meet the shuffle end to end, in a scratch buffer. */
INLINE void move_by_scratch(bool pack, const Job *job, byte *chunk, byte *array, const Tile *tile,
                            Axis row)
{
    _Alignas(CACHE_LINE) byte scratch[SCRATCH_NBYTES];
    ptrdiff_t steps[TILE_ROWS], size = job->itemsize, items = tile->rows * row.length;
    for (int r = 0; r < tile->rows; r++)
        steps[r] = r * row.length;
    if (pack)
        move_rows(pack, scratch, steps, array, tile, row, size);
    if (tile->steps[tile->rows - 1] + row.length - tile->steps[0] == items)
        transpose(pack, chunk + tile->steps[0], job->chunk_items, scratch, items, size);
    else
        for (int r = 0; r < tile->rows; r++)
            transpose(pack, chunk + tile->steps[r], job->chunk_items, scratch + steps[r] * size,
                      row.length, size);
    if (!pack)
        move_rows(pack, scratch, steps, array, tile, row, size);
}

INLINE void move_tile(bool pack, const Job *job, byte *chunk, byte *array, const Tile *tile,
                      Axis row)
{
    ptrdiff_t size = job->itemsize, fits = SCRATCH_NBYTES / TILE_ROWS / size;
    bool dense = row.stride == size;
    bool direct = !fits || (dense && row.length >= least(fits, 4 * LANES));
    ptrdiff_t width = dense && (direct || !job->shuffled) ? row.length : fits ? fits : 1;
    for (ptrdiff_t at = 0; at < row.length; at += width) {
        Axis part = {least(width, row.length - at), 1, row.stride};
        byte *a = chunk + at * pitch(job), *b = array + at * row.stride;
        if (!job->shuffled)
            move_rows(pack, a, tile->steps, b, tile, part, size);
        else if (!direct)
            move_by_scratch(pack, job, a, b, tile, part);
        else
            for (int r = 0; r < tile->rows; r++)
                transpose(pack, a + tile->steps[r], job->chunk_items, b + tile->strides[r],
                          part.length, size);
    }
}

/* The processor cannot guess where the next short row lies. */
INLINE void prefetch_tile(const byte *array, const Tile *tile, ptrdiff_t row_nbytes)
{
    for (int r = 0; r < tile->rows; r++) {
        const byte *row = array + tile->strides[r];
        for (ptrdiff_t at = 0; at < row_nbytes; at += CACHE_LINE)
            __builtin_prefetch(row + at);
        __builtin_prefetch(row + row_nbytes - 1);
    }
}

INLINE void move_run(bool pack, const Job *job, const Run *run)
{
    Rows rows;
    Tile tiles[2];
    start_rows(&rows, job, run->extent);
    Axis row = rows.axes[0];
    ptrdiff_t row_nbytes = row.length * job->itemsize;
    bool short_rows = row.stride == job->itemsize && row_nbytes <= SHORT_ROW_NBYTES;
    next_tile(&rows, &tiles[0]);
    for (int now = 0; tiles[now].rows; now = !now) {
        next_tile(&rows, &tiles[!now]);
        for (int i = 0; i < run->count; i++) {
            if (short_rows)
                prefetch_tile(run->in_array[i], &tiles[!now], row_nbytes);
            move_tile(pack, job, run->in_chunk[i], run->in_array[i], &tiles[now], row);
        }
    }
}

/* The number of cells that a chunk shares with the array, their extent, and the first of them. */
static ptrdiff_t overlap(const Job *job, const int64_t *origin, ptrdiff_t *extent,
                         ptrdiff_t *step, ptrdiff_t *stride)
{
    ptrdiff_t cells = 1;
    *step = *stride = 0;
    for (int d = 0; d < job->rank; d++) {
        if (origin[d] >= job->shape[d] || origin[d] <= -job->chunk_shape[d])
            return 0;
        ptrdiff_t skipped = origin[d] < 0 ? (ptrdiff_t)-origin[d] : 0;
        ptrdiff_t start = origin[d] < 0 ? 0 : (ptrdiff_t)origin[d];
        extent[d] = least(job->chunk_shape[d] - skipped, job->shape[d] - start);
        cells *= extent[d];
        *step = *step * job->chunk_shape[d] + skipped;
        *stride += start * job->strides[d];
    }
    return cells;
}

static void fill_chunk(const Job *job, byte *chunk)
{
    ptrdiff_t size = job->itemsize, nbytes = job->chunk_items * size;
    if (job->shuffled) {
        for (ptrdiff_t plane = 0; plane < size; plane++)
            memset(chunk + plane * job->chunk_items, job->fill[plane], (size_t)job->chunk_items);
        return;
    }
    memcpy(chunk, job->fill, (size_t)size);
    for (ptrdiff_t done = size; done < nbytes; done += least(done, nbytes - done))
        memcpy(chunk + done, chunk, (size_t)least(done, nbytes - done));
}

static void finish_run(const Job *job, Run *run)
{
    if (run->count && job->fill)
        move_run(true, job, run);
    else if (run->count)
        move_run(false, job, run);
    run->count = 0;
}

/* Each of `chunks` holds chunk_items * itemsize bytes, which is not 0. Any origin is safe. */
static void move_chunks(const Job *job, byte *const *chunks, const byte *origins, ptrdiff_t count)
{
    size_t rank = (size_t)job->rank;
    Run run;
    run.count = 0;
    for (ptrdiff_t i = 0; i < count; i++) {
        int64_t origin[MAX_RANK];
        ptrdiff_t extent[MAX_RANK], step, stride;
        memcpy(origin, origins + (size_t)i * rank * sizeof *origin, rank * sizeof *origin);
        ptrdiff_t cells = overlap(job, origin, extent, &step, &stride);
        if (job->fill && cells < job->chunk_items)
            fill_chunk(job, chunks[i]);
        if (!cells)
            continue;
        if (run.count == RUN_CHUNKS ||
            (run.count && memcmp(extent, run.extent, rank * sizeof *extent)))
            finish_run(job, &run);
        memcpy(run.extent, extent, rank * sizeof *extent);
        run.in_chunk[run.count] = chunks[i] + step * pitch(job);
        run.in_array[run.count++] = job->array + stride;
    }
    finish_run(job, &run);
}
