/* Times MPI by the method of `allrail bench`: f32, summed where it reduces, on heap buffers whose
 * inputs are rewritten before each call.
 * Takes an operation and then sizes in bytes, and prints one JSON object for each size. */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, ALL_TO_ALL, SEND_RECEIVE, PING_PONG, OPERATIONS };
static const char *const NAMES[] = {"all-reduce", "all-gather", "reduce-scatter",
                                    "broadcast",  "all-to-all", "send-receive", "ping-pong"};
enum { MOST_SAMPLES = 100000 };

static int rank, ranks, operation, count, block;
static float *input, *output;

static float value(int of_rank, long index, int round) {
    return (float)((index * 7 + of_rank * 13 + round * 31) % 8191);
}

static float expected(long index, int round) {
    switch (operation) {
    case ALL_GATHER: return value(index / block, index % block, round);
    case BROADCAST: return value(0, index, round);
    case ALL_TO_ALL: return value(index / block, (long)rank * block + index % block, round);
    case SEND_RECEIVE:
    case PING_PONG: return value((rank + ranks - 1) % ranks, index, round);
    }
    float sum = 0;
    if (operation == REDUCE_SCATTER) index += (long)rank * block;
    for (int other = 0; other < ranks; other++) sum += value(other, index, round);
    return sum;
}

static int call(void) {
    MPI_Comm world = MPI_COMM_WORLD;
    switch (operation) {
    case ALL_REDUCE: return MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, world);
    case ALL_GATHER: return MPI_Allgather(input, block, MPI_FLOAT, output, block, MPI_FLOAT, world);
    case REDUCE_SCATTER: return MPI_Reduce_scatter_block(input, output, block, MPI_FLOAT, MPI_SUM, world);
    case BROADCAST: return MPI_Bcast(output, count, MPI_FLOAT, 0, world);
    case ALL_TO_ALL: return MPI_Alltoall(input, block, MPI_FLOAT, output, block, MPI_FLOAT, world);
    case PING_PONG:
        if (rank == 0) MPI_Send(input, count, MPI_FLOAT, 1, 0, world);
        MPI_Recv(output, count, MPI_FLOAT, (rank + ranks - 1) % ranks, 0, world, MPI_STATUS_IGNORE);
        return rank == 0 ? MPI_SUCCESS : MPI_Send(input, count, MPI_FLOAT, (rank + 1) % ranks, 0, world);
    default:
        return MPI_Sendrecv(input, count, MPI_FLOAT, (rank + 1) % ranks, 0, output, count, MPI_FLOAT,
                            (rank + ranks - 1) % ranks, 0, world, MPI_STATUS_IGNORE);
    }
}

static void rewrite(void) {
    float *values = operation == BROADCAST ? output : input;
    for (long i = 0, all = operation == ALL_GATHER ? block : count; i < all; i++) values[i] = NAN;
}

static long check(int round) {
    for (long i = 0; i < count; i++) {
        input[i] = value(rank, i, round);
        output[i] = operation == BROADCAST ? input[i] : NAN;
    }
    call();
    long wrong = 0;
    for (long i = 0; i < (operation == REDUCE_SCATTER ? block : count); i++)
        wrong += output[i] != expected(i, round);
    return wrong;
}

static double slowest(double seconds) {
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

/* The slowest rank's mean over back-to-back calls, in seconds. */
static double time_calls(long calls) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (long done = 0; done < calls; done++) rewrite(), call();
    return slowest((MPI_Wtime() - start) / calls);
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The highest of the ranks' 99th percentiles, with each call timed by itself. */
static double tail(long calls) {
    static double times[MOST_SAMPLES];
    if (calls > MOST_SAMPLES) calls = MOST_SAMPLES;
    MPI_Barrier(MPI_COMM_WORLD);
    for (long done = 0; done < calls; done++) {
        rewrite();
        double start = MPI_Wtime();
        call();
        times[done] = MPI_Wtime() - start;
    }
    qsort(times, calls, sizeof *times, compare);
    return slowest(times[calls * 99 / 100]);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    while (argc > 1 && strcmp(argv[1], NAMES[operation]))
        if (++operation == OPERATIONS) MPI_Abort(MPI_COMM_WORLD, 1);
    for (int arg = 2; arg < argc; arg++) {
        long bytes = atol(argv[arg]);
        count = bytes / sizeof(float), block = count / ranks;
        if (operation == ALL_GATHER || operation == REDUCE_SCATTER || operation == ALL_TO_ALL)
            count = block * ranks;
        input = malloc(bytes), output = malloc(bytes);
        if (!input || !output) MPI_Abort(MPI_COMM_WORLD, 1);
        long wrong = check(0) + check(1);
        double estimate;
        for (long calls = 1; (estimate = time_calls(calls)) * calls < 0.02;) calls *= 2;
        long calls = 0.25 / estimate < 5 ? 5 : (long)(0.25 / estimate);
        double seconds = time_calls(calls), p99 = operation == ALL_REDUCE && bytes <= 4096 ? tail(calls) : 0;
        wrong += check(2) + check(3);
        MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        if (rank == 0)
            printf("{\"bytes\": %ld, \"time_us\": %f, \"p99_us\": %f, \"wrong\": %ld}\n", bytes,
                   seconds * 1e6, p99 * 1e6, wrong);
        free(input);
        free(output);
    }
    return MPI_Finalize();
}
