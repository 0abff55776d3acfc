// Writes a task's sums in runs of neighbouring weights: to the epilogue, or to the partial sums of split-K.

#include "cpu/task.h"
#include "common/epilogue.h"

typedef struct {
    __global float *partials;  // null when the sums are final
    Epilogue epilogue;
} Output;

// Where the micro-kernel may store the weights itself, or null: they must be whole vectors that need no update.
INLINE __global float *plain_destination(__constant GemmArguments *gemm, const Task *task, const Output *output) {
    bool are_vectors =
        !gemm->lanes_are_groups && gemm->columns.weight_stride == 1 && task->columns.channels % LANES == 0;
    bool are_stored = output->partials || (RULE == SUM && !output->epilogue.slot0);
    if (!are_vectors || !are_stored || gemm->points > 1) return 0;
    return (output->partials ? output->partials : output->epilogue.values) + task->first_group * gemm->weight_group_stride;
}

// A row or column of the sums: where it lies there, and its share of a weight's index.
typedef struct {
    long weight;
    int sum, panel;
} Line;

OUTLINE void write_run(Output *output, long index, const float *values, int count) {
    if (output->partials) {
        for (int i = 0; i < count; i += 8)
            store_lanes(output->partials, index + i, count - i, *(const Unaligned8 *)(values + i));
        return;
    }
    Epilogue epilogue = output->epilogue;
    int i = 0;
    for (; i + 8 <= count; i += 8) emit(&epilogue, index + i, 8, *(const Unaligned8 *)(values + i));
    if (i < count) emit(&epilogue, index + i, count - i, *(const Unaligned8 *)(values + i));
    output->epilogue.gradient_squares = epilogue.gradient_squares;
    output->epilogue.delta_squares = epilogue.delta_squares;
}

// Called well before the weight is written, since a store to a line that is not in the cache must wait for it.
INLINE void prefetch_weight(const Output *output, long index) {
    prefetch_item(output->partials ? output->partials : output->epilogue.values, index, float32_code);
    if (RULE == SUM || output->partials) return;
    prefetch_item(output->epilogue.old_values, index, float32_code);
    if (output->epilogue.old_slot0) prefetch_item(output->epilogue.old_slot0, index, float32_code);
    if (output->epilogue.slot0) prefetch_item(output->epilogue.slot0, index, float32_code);
}

// Lists a block's lines in the order of the weights, and returns their number. Each item is `channel_step` channels,
// its lines are `pitch` apart in the sums, and a Winograd product's taps are whole planes apart.
OUTLINE int list_lines(__constant PackedOperand *operand, const Block *block, int items, int channel_step, int pitch,
                       int plane, bool is_winograd, bool taps_first, Line *lines) {
    int taps = tap_count(block);
    for (int number = 0; number < taps; number++) {
        Tap tap = tap_of(operand, block, number);
        ROLLED for (int item = 0; item < items; item++) {
            int sum = is_winograd ? tap.planes * plane + item * pitch : (item * taps + number) * pitch;
            lines[taps_first ? item * taps + number : number * items + item] =
                (Line){tap.weight + item * channel_step * operand->weight_stride, sum, item};
        }
    }
    return items * taps;
}

typedef struct {
    Line rows[MOST_LINES], columns[MOST_LINES];
    int row_count, column_count;
} Lines;

#define LONGEST_RUN 256

// For weights that are neighbours along the lanes.
INLINE void write_along_lanes(Output *output, const Lines *lines, const int *lanes, long base,
                              __local const float16 *sums) {
    float run[LONGEST_RUN + LANES];
    for (const Line *row = lines->rows; row < lines->rows + lines->row_count; row++)
        for (const Line *column = lines->columns, *end = column + lines->column_count; column < end;) {
            long start = column->weight;
            int length = 0;
            for (; column < end && column->weight == start + length && length < LONGEST_RUN; column++) {
                *(Unaligned16 *)(run + length) = sums[row->sum + column->sum];
                prefetch_weight(output, base + row->weight + column->weight);
                length += lanes[column->panel];
            }
            write_run(output, base + row->weight + start, run, length);
        }
}

INLINE void write_along_rows(Output *output, const Lines *lines, const int *lanes, long base, long lane_stride,
                             __local const float16 *sums) {
    float8 runs[LANES][LONGEST_RUN / 8 + 2];  // spare, to fall in different cache sets
    for (const Line *column = lines->columns; column < lines->columns + lines->column_count; column++)
        for (int row = 0, length; row < lines->row_count; row += length) {
            const Line *rows = lines->rows + row;
            int most = min(lines->row_count - row, LONGEST_RUN);
            for (length = 1; length < most && rows[length].weight == rows->weight + length;) length++;
            long index = base + rows->weight + column->weight;
            for (int at = 0; at < length; at += 8) {
                UNROLL for (int i = 0; i < 8; i++) prefetch_weight(output, index + (i + at % 16) * lane_stride + at);
                float16 v[8];
                UNROLL for (int i = 0; i < 8; i++) v[i] = sums[column->sum + rows[at + i < length ? at + i : at].sum];
                transpose(v);
                UNROLL for (int i = 0; i < 8; i++) {
                    runs[i][at / 8] = v[i].lo;
                    runs[i + 8][at / 8] = v[i].hi;
                }
            }
            for (int lane = 0; lane < lanes[column->panel]; lane++)
                write_run(output, index + lane * lane_stride, (const float *)runs[lane], length);
        }
}

// The sums are [unit][point][column][row], with `pitch` rows in a column and `plane` sums in a point.
OUTLINE void write_weights(__constant GemmArguments *gemm, const Task *task, __local const float16 *sums, int pitch,
                           int plane, Output *output) {
    Lines lines;
    bool is_winograd = gemm->points > 1;
    lines.row_count = list_lines(&gemm->rows, &task->rows, task->rows.channels, 1, 1, plane, is_winograd,
                                 gemm->rows.taps_first, lines.rows);
    lines.column_count = list_lines(&gemm->columns, &task->columns, task->columns.panels,
                                    gemm->lanes_are_groups ? 1 : LANES, pitch, plane, is_winograd, false,
                                    lines.columns);
    long lane_stride = gemm->lanes_are_groups ? gemm->weight_group_stride : gemm->columns.weight_stride;
    for (int unit = 0; unit < task->units; unit++, sums += gemm->points * plane) {
        int lanes[MOST_PANELS];
        ROLLED for (int panel = 0; panel < task->columns.panels; panel++)
            lanes[panel] = panel_of(gemm, task, &task->columns, unit, panel).lanes;
        long base = panel_of(gemm, task, &task->columns, unit, 0).group * gemm->weight_group_stride;
        if (lane_stride == 1) write_along_lanes(output, &lines, lanes, base, sums);
        else write_along_rows(output, &lines, lanes, base, lane_stride, sums);
    }
}
