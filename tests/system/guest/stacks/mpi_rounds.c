/* Rank 0 sends each buffer to rank 1, or with the argument "put" writes it into that rank's window. */
#include <mpi.h>

#include "rounds.h"

enum { SENDER, RECEIVER };

static MPI_Win window = MPI_WIN_NULL;
static char *arrived;

static bool send_buffer(char *buffer, char value)
{
    if (window == MPI_WIN_NULL) {
        MPI_Send(buffer, BYTES, MPI_BYTE, RECEIVER, 0, MPI_COMM_WORLD);
    } else {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, RECEIVER, 0, window);
        MPI_Put(buffer, BYTES, MPI_BYTE, RECEIVER, 0, BYTES, MPI_BYTE, window);
        MPI_Win_unlock(RECEIVER, window);
    }
    bool is_right;
    MPI_Send(&value, 1, MPI_CHAR, RECEIVER, 0, MPI_COMM_WORLD);
    MPI_Recv(&is_right, 1, MPI_C_BOOL, RECEIVER, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return is_right;
}

static void check_buffer(void)
{
    char value;
    if (window == MPI_WIN_NULL)
        MPI_Recv(arrived, BYTES, MPI_BYTE, SENDER, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Recv(&value, 1, MPI_CHAR, SENDER, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    bool is_right = is_filled(arrived, value);
    memset(arrived, 0, BYTES);
    MPI_Send(&is_right, 1, MPI_C_BOOL, SENDER, 0, MPI_COMM_WORLD);
}

int main(int count, char **arguments)
{
    int rank;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    arrived = map(BYTES);
    if (count > 1 && strcmp(arguments[1], "put") == 0)
        MPI_Win_create(arrived, BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);

    if (rank == SENDER)
        run_rounds(send_buffer);
    else
        for (int send = 0; send < WAYS * (ROUNDS + 1) * SENDS; send++)
            check_buffer();

    if (window != MPI_WIN_NULL)
        MPI_Win_free(&window);
    MPI_Finalize();
    return 0;
}
