/* The work of collectives.rs, through MPI. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define SECONDS 0.15

static int rank, size;
static long count;
static double *input, *output, round_number;

static void call(const char *kind) {
    long last = count - 1, block = count / size;
    double round = ++round_number, own = round + rank, got, expected;
    double sum = round * size + size * (size - 1) / 2, of_last_rank = round + size - 1;
    if (!strcmp(kind, "barrier")) {
        MPI_Barrier(WORLD);
        return;
    } else if (!strcmp(kind, "allreduce")) {
        output[last] = own;
        MPI_Allreduce(MPI_IN_PLACE, output, count, MPI_DOUBLE, MPI_SUM, WORLD);
        got = output[last], expected = sum;
    } else if (!strcmp(kind, "broadcast")) {
        output[last] = own;
        MPI_Bcast(output, count, MPI_DOUBLE, 0, WORLD);
        got = output[last], expected = round;
    } else if (!strcmp(kind, "allgather")) {
        input[block - 1] = own;
        MPI_Allgather(input, block, MPI_DOUBLE, output, block, MPI_DOUBLE, WORLD);
        got = output[last], expected = of_last_rank;
    } else {
        for (long end = block; end <= count; end += block) input[end - 1] = own;
        if (!strcmp(kind, "reduce_scatter")) {
            MPI_Reduce_scatter_block(input, output, block, MPI_DOUBLE, MPI_SUM, WORLD);
            got = output[block - 1], expected = sum;
        } else {
            MPI_Alltoall(input, block, MPI_DOUBLE, output, block, MPI_DOUBLE, WORLD);
            got = output[last], expected = of_last_rank;
        }
    }
    if (got != expected) { fprintf(stderr, "%s gave %g, not %g\n", kind, got, expected); MPI_Abort(WORLD, 1); }
}

static double batch(const char *kind, long calls) {
    MPI_Barrier(WORLD);
    double took = MPI_Wtime();
    while (calls--) call(kind);
    MPI_Barrier(WORLD);
    took = MPI_Wtime() - took;
    MPI_Bcast(&took, 1, MPI_DOUBLE, 0, WORLD);
    return took;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    for (int a = 1; a < argc; a++) {
        char kind[32];
        long bytes, calls = 1;
        double took;
        if (sscanf(argv[a], "%31[^:]:%ld", kind, &bytes) != 2 || !(input = malloc(bytes)) || !(output = malloc(bytes))) MPI_Abort(WORLD, 2);
        count = bytes / 8;
        explicit_bzero(input, bytes);
        explicit_bzero(output, bytes);
        batch(kind, 1);
        while ((took = batch(kind, calls)) < SECONDS / 3) calls *= 2;
        calls = calls * SECONDS / took + 1;
        took = batch(kind, calls);
        if (!rank) printf("%s %.3f us\n", argv[a], took / calls * 1e6);
        free(input);
        free(output);
    }
    MPI_Finalize();
}
