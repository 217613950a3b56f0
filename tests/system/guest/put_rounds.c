/* Rank 0 maps a buffer, puts it into rank 1's window and unmaps it, again and again. The kernel hands out
 * the same address each time, so a cache that misses an unmap sends the bytes of an earlier round.
 * Each buffer is put twice, so that a working cache has hits. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { ROUNDS = 20, BYTES = 1 << 20, SENDER = 0, RECEIVER = 1 };

static void put_new_buffer(MPI_Win window, int value)
{
    char *buffer = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffer == MAP_FAILED) {
        perror("mmap");
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    memset(buffer, value, BYTES);
    for (int repeat = 0; repeat < 2; repeat++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, RECEIVER, 0, window);
        MPI_Put(buffer, BYTES, MPI_BYTE, RECEIVER, 0, BYTES, MPI_BYTE, window);
        MPI_Win_unlock(RECEIVER, window);
    }
    munmap(buffer, BYTES);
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
    int rank, wrong_rounds = 0;
    MPI_Win window;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_create(memory, BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);

    for (int round = 1; round <= ROUNDS; round++) {
        if (rank == SENDER)
            put_new_buffer(window, round);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == RECEIVER)
            wrong_rounds += !arrived(window, memory, round);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    if (rank == RECEIVER)
        printf("rounds=%d wrong_rounds=%d\n", ROUNDS, wrong_rounds);

    MPI_Win_free(&window);
    MPI_Finalize();
    return 0;
}
