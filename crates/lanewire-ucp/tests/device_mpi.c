// Two ranks of MPI exchange a GPU's memory, which each frees at once and allocates again.
// With an argument, they start CUDA only after their first messages.
#include <mpi.h>
#include <string.h>

#include "gpu.h"

int main(int count, char **arguments) {
    enum { LONGEST = 9 << 20 };
    static unsigned char own[LONGEST], theirs[LONGEST];
    const int lengths[] = {1, 100, 5000, 200000, LONGEST, LONGEST};
    int rank;
    if (count == 1) on_device(1);
    MPI_Init(&count, &arguments);
    MPI_Barrier(MPI_COMM_WORLD);
    if (count > 1) {
        long (*count_of)(const char *) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "stand_in_count");
        if (count_of("starts")) puts("CUDA was started unasked"), MPI_Abort(MPI_COMM_WORLD, 1);
    }
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int round = 0; round < 6; round++) {
        int length = lengths[round];
        unsigned char *source = on_device(length), *target = on_device(length);
        MPI_Request receive;
        for (int at = 0; at < length; at++) own[at] = at % 251 + round + rank;
        copy(source, own, length);
        MPI_Irecv(target, length, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &receive);
        MPI_Send(source, length, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
        driver("cuMemFree_v2", source, 0, 0);
        MPI_Wait(&receive, MPI_STATUS_IGNORE);
        copy(theirs, target, length);
        for (int at = 0; at < length; at++)
            if (theirs[at] != (unsigned char)(at % 251 + round + !rank)) MPI_Abort(MPI_COMM_WORLD, 1);
        driver("cuMemFree_v2", target, 0, 0);
        driver("cuCtxPopCurrent_v2", &source, 0, 0);
        driver("cuCtxPopCurrent_v2", &source, 0, 0);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (!rank) puts("all arrived");
    MPI_Finalize();
}
