/* Rank 0 puts a buffer into rank 1's window, replaces the buffer's pages and puts it again, in each way
 * and by each route of replace.h. A cache that misses the replacement sends the earlier bytes. The first
 * put is made twice, so that a working cache has hits. */
#include <mpi.h>

#include "replace.h"

enum { BYTES = 1 << 18, SENDER = 0, RECEIVER = 1 };

static void put(MPI_Win window, char *buffer, int value)
{
    memset(buffer, value, BYTES);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, RECEIVER, 0, window);
    MPI_Put(buffer, BYTES, MPI_BYTE, RECEIVER, 0, BYTES, MPI_BYTE, window);
    MPI_Win_unlock(RECEIVER, window);
}

static void send_round(MPI_Win window, enum route route, enum way way, int value)
{
    char *buffer = map_apart(BYTES);
    put(window, buffer, 0);
    put(window, buffer, 0);
    replace_pages(route, way, buffer, BYTES);
    put(window, buffer, value);
}

static int arrived(MPI_Win window, const char *memory, int value)
{
    int right = 1;
    MPI_Win_lock(MPI_LOCK_SHARED, RECEIVER, 0, window);
    for (int i = 0; i < BYTES; i++)
        right &= memory[i] == value;
    MPI_Win_unlock(RECEIVER, window);
    return right;
}

int main(int argc, char **argv)
{
    static char memory[BYTES] __attribute__((aligned(4096)));
    int rank, round = 0;
    MPI_Win window;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_create(memory, BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);

    for (enum route route = 0; route < ROUTES; route++) {
        int wrong = 0;
        for (enum way way = 0; way < WAYS; way++) {
            round++;
            if (rank == SENDER)
                send_round(window, route, way, round);
            MPI_Barrier(MPI_COMM_WORLD);
            if (rank == RECEIVER)
                wrong += !arrived(window, memory, round);
            MPI_Barrier(MPI_COMM_WORLD);
        }
        if (rank == RECEIVER)
            printf("wrong_%s=%d\n", route_names[route], wrong);
    }

    MPI_Win_free(&window);
    MPI_Finalize();
    return 0;
}
