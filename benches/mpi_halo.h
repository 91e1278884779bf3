/* The cases of mpi_bench.c for a 4-D halo exchange with persistent sends.
 *
 * The work is that of `lanewire bench halo`: an array of doubles with one layer of ghosts, on a periodic
 * 2 x 1 x 1 x 1 grid, so that three dimensions wrap onto the rank itself. `size` is the bytes of one face.
 * The first round, which is never timed, sets up and checks every ghost.
 */
enum { FACES = 8, PADDING = 2 };
static long edge, strides[4];
static double *field, *packed;

/* Faces are numbered so: the low and the high one of each dimension. */
static long sent_layer(int face) { return face & 1 ? edge : 1; }
static long ghost_layer(int face) { return face & 1 ? edge + 1 : 0; }
static int neighbour(int face) { return face < 2 ? peer : rank; }
static double *slot(int number) { return packed + number * edge * edge * edge; }

static inline void copy_layer(int face, long layer, double *flat, int is_packing) {
    long step[3];
    double *corner = field + layer * strides[face / 2];
    for (int dimension = 0, n = 0; dimension < 4; dimension++)
        if (dimension != face / 2) corner += step[n++] = strides[dimension];
    for (long i = 0; i < edge; i++)
        for (long j = 0; j < edge; j++, flat += edge) {
            double *row = corner + i * step[0] + j * step[1];
            if (step[2] == 1) memcpy(is_packing ? flat : row, is_packing ? row : flat, edge * sizeof *row);
            else if (is_packing) for (long k = 0; k < edge; k++) flat[k] = row[k * step[2]];
            else for (long k = 0; k < edge; k++) row[k * step[2]] = flat[k];
        }
}

static MPI_Datatype layer_type(int face, long layer) {
    int whole[4], part[4], first[4];
    MPI_Datatype type;
    for (int dimension = 0; dimension < 4; dimension++) {
        whole[dimension] = edge + PADDING;
        part[dimension] = dimension == face / 2 ? 1 : edge;
        first[dimension] = dimension == face / 2 ? layer : 1;
    }
    MPI_Type_create_subarray(4, whole, part, first, MPI_ORDER_C, MPI_DOUBLE, &type);
    MPI_Type_commit(&type);
    return type;
}

static void open_halo(long size, int is_packed) {
    int count = size / sizeof *field;
    for (edge = 1; edge * edge * edge < count;) edge++;
    for (int dimension = 3; dimension >= 0; dimension--) strides[dimension] = dimension == 3 ? 1 : strides[dimension + 1] * (edge + PADDING);
    long sites = strides[0] * (edge + PADDING);
    field = (double *)buffer;
    packed = field + (sites + 511) / 512 * 512;
    for (long site = 0; site < sites; site++) field[site] = 2 * site + rank;
    for (int face = 0; face < FACES; face++) {
        MPI_Request *receive = &requests[face], *send = &requests[FACES + face];
        if (is_packed) {
            MPI_Recv_init(slot(face), count, MPI_DOUBLE, neighbour(face), face ^ 1, WORLD, receive);
            MPI_Send_init(slot(FACES + face), count, MPI_DOUBLE, neighbour(face), face, WORLD, send);
        } else {
            MPI_Recv_init(field, 1, layer_type(face, ghost_layer(face)), neighbour(face), face ^ 1, WORLD, receive);
            MPI_Send_init(field, 1, layer_type(face, sent_layer(face)), neighbour(face), face, WORLD, send);
        }
    }
}

static void check_halo(void) {
    for (long site = 0; site < strides[0] * (edge + PADDING); site++) {
        int outside = 0, face = 0;
        for (int dimension = 0; dimension < 4; dimension++) {
            long at = site / strides[dimension] % (edge + PADDING);
            if (at == 0 || at > edge) { outside++; face = 2 * dimension + (at > edge); }
        }
        long source = site + (sent_layer(face ^ 1) - ghost_layer(face)) * strides[face / 2];
        if (field[site] == (outside == 1 ? 2 * source + neighbour(face) : 2 * site + rank)) continue;
        fprintf(stderr, "wrong value at site %ld\n", site);
        MPI_Abort(WORLD, 1);
    }
}

static void typed_halo(long size, int window, long round) {
    if (round == 1) open_halo(size, 0);
    MPI_Startall(2 * FACES, requests);
    MPI_Waitall(2 * FACES, requests, MPI_STATUSES_IGNORE);
    if (round == 1) check_halo();
}

/* Each face leaves as soon as it is packed, and the other rank's are unpacked last. */
static void packed_halo(long size, int window, long round) {
    if (round == 1) open_halo(size, 1);
    MPI_Startall(FACES, requests);
    for (int face = 0; face < FACES; face++) {
        copy_layer(face, sent_layer(face), slot(FACES + face), 1);
        MPI_Start(&requests[FACES + face]);
    }
    for (int face = FACES - 1; face >= 0; face--) {
        MPI_Wait(&requests[face], MPI_STATUS_IGNORE);
        copy_layer(face, ghost_layer(face), slot(face), 0);
    }
    MPI_Waitall(FACES, requests + FACES, MPI_STATUSES_IGNORE);
    if (round == 1) check_halo();
}
