/* Messages of 8 bytes between two ranks that take turns, for counting instructions under callgrind.
 *
 * A rank waits for its turn in a FIFO, outside MPI, so no counted call ever polls in vain.
 * Arguments: a directory that holds the FIFOs `0` and `1`; how many receives are posted at once; how many
 * messages go in one turn; and how many are counted. With more receives than a turn has messages, they match
 * in the opposite order.
 */
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

enum { MAX_DEPTH = 16384 };
#define WORLD MPI_COMM_WORLD
#define COUNTED(...) do { CALLGRIND_TOGGLE_COLLECT; __VA_ARGS__; CALLGRIND_TOGGLE_COLLECT; } while (0)

static int rank, fifos[2], depth, burst;
static long values[MAX_DEPTH];
static MPI_Request requests[MAX_DEPTH];

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "%s\n", what);
    MPI_Abort(WORLD, 1);
}

static void give_turn(void) { require(write(fifos[!rank], "", 1) == 1, "cannot write to the FIFO"); }
static void await_turn(void) { char byte; require(read(fifos[rank], &byte, 1) == 1, "cannot read the FIFO"); }

/* Lets credits and acknowledgements pass, as a program's waiting would. */
static void settle(void) { int found; MPI_Iprobe(!rank, MAX_DEPTH, WORLD, &found, MPI_STATUS_IGNORE); }

static int tag(int i) { return depth > burst ? i : 0; }

static void send_round(long round) {
    for (int end = depth; end > 0; end -= burst) {
        await_turn();
        settle();
        for (int i = end - 1; i >= end - burst; i--) values[i] = round + tag(i);
        if (depth == burst && burst > 1) COUNTED(
            for (int i = 0; i < burst; i++) MPI_Isend(&values[i], 1, MPI_LONG, 1, 0, WORLD, &requests[i]);
            MPI_Waitall(burst, requests, MPI_STATUSES_IGNORE));
        else COUNTED(for (int i = end - 1; i >= end - burst; i--) MPI_Send(&values[i], 1, MPI_LONG, 1, tag(i), WORLD));
        give_turn();
    }
}

static void receive_round(long round) {
    COUNTED(for (int i = 0; i < depth; i++) MPI_Irecv(&values[i], 1, MPI_LONG, 0, tag(i), WORLD, &requests[i]));
    for (int end = depth; end > 0; end -= burst) {
        give_turn();
        await_turn();
        COUNTED(MPI_Waitall(burst, &requests[end - burst], MPI_STATUSES_IGNORE));
        for (int i = end - burst; i < end; i++) require(values[i] == round + tag(i), "wrong payload");
    }
}

static void run(long messages, int half) {
    for (long round = 0; round < messages / depth; round++) (rank ? receive_round : send_round)(half * messages + round + 1);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    require(argc == 5 && chdir(argv[1]) == 0, "usage: DIRECTORY DEPTH BURST MESSAGES");
    depth = atoi(argv[2]), burst = atoi(argv[3]);
    require(burst > 0 && depth > 0 && depth <= MAX_DEPTH && depth % burst == 0, "the bursts must make up the depth");
    fifos[0] = open("0", O_RDWR), fifos[1] = open("1", O_RDWR);
    MPI_Barrier(WORLD);
    /* The first half connects and fills the free lists. */
    run(atol(argv[4]), 0);
    CALLGRIND_START_INSTRUMENTATION;
    run(atol(argv[4]), 1);
    CALLGRIND_STOP_INSTRUMENTATION;
    MPI_Finalize();
}
