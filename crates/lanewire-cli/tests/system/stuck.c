// Two ranks make the file argv[2], and then hang in the way that argv[1] names.
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int count, char **arguments) {
    int rank, value = 0;
    MPI_Init(0, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    fclose(fopen(arguments[2], "w"));
    if (!strcmp(arguments[1], "absent")) {
        if (!rank) MPI_Barrier(MPI_COMM_WORLD);
    } else if (!strcmp(arguments[1], "mixed")) {
        rank ? MPI_Barrier(MPI_COMM_WORLD) : MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    } else {
        if (rank && !strcmp(arguments[1], "tag")) MPI_Send(&value, 1, MPI_INT, 0, 8, MPI_COMM_WORLD);
        MPI_Recv(&value, 1, MPI_INT, !rank, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    pause();
}
