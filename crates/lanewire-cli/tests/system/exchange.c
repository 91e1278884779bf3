// Two ranks exchange a number in each round, and sleep while they wait. With the path of a file, they make that file after
// the first round, and go on until it is gone. With OMPI_PROBES set, they probe before each receive.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int exchange(int peer, int own) {
    int other = -1, is_done = 0;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Issend(&own, 1, MPI_INT, peer, 0, MPI_COMM_WORLD, &requests[1]);
    for (int has_come = !getenv("OMPI_PROBES"); !has_come; usleep(2000))
        MPI_Iprobe(peer, 0, MPI_COMM_WORLD, &has_come, statuses);
    MPI_Irecv(&other, 1, MPI_INT, peer, 0, MPI_COMM_WORLD, &requests[0]);
    while (usleep(2000), MPI_Testall(2, requests, &is_done, statuses), !is_done) {}
    return other;
}

int main(int count, char **arguments) {
    int rank, goes_on = count > 1;
    MPI_Init(0, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (exchange(!rank, rank + 7) != !rank + 7) MPI_Abort(MPI_COMM_WORLD, 3);
    if (goes_on && !rank) fclose(fopen(arguments[1], "w"));
    while (goes_on) {
        int is_there = rank || !access(arguments[1], F_OK);
        goes_on = exchange(!rank, is_there) && is_there;
    }
    MPI_Finalize();
    // One write, so that the lines of the ranks do not mix.
    return write(1, "done\n", 5) != 5;
}
