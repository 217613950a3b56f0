/* MPI_THREAD_MULTIPLE: on two ranks, threads put and get through buffers that they map and unmap. */
#include <mpi.h>
#include <pthread.h>

#include "check.h"

enum { THREADS = 4, BUFFERS = 25, USES_PER_BUFFER = 4, PAGES = 16 };

static MPI_Win window;
static int peer;

static void *put_and_get(void *argument)
{
    intptr_t thread = (intptr_t) argument;
    int size = (int) (PAGES * PAGE);
    for (int buffer = 0; buffer < BUFFERS; buffer++) {
        char *sent = map_pages(PAGES), *received = map_pages(PAGES);
        for (int use = 0; use < USES_PER_BUFFER; use++) {
            for (int i = 0; i < size; i++)
                sent[i] = (char) (i * 7 + thread * 64 + buffer * USES_PER_BUFFER + use);
            MPI_Put(sent, size, MPI_BYTE, peer, thread * size, size, MPI_BYTE, window);
            MPI_Win_flush(peer, window);
            MPI_Get(received, size, MPI_BYTE, peer, thread * size, size, MPI_BYTE, window);
            MPI_Win_flush(peer, window);
            CHECK_OK(memcmp(sent, received, (size_t) size));
        }
        CHECK(munmap(sent, (size_t) size) == 0 && munmap(received, (size_t) size) == 0);
    }
    return NULL;
}

int main(void)
{
    int provided, rank;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided);
    CHECK_EQ(provided, MPI_THREAD_MULTIPLE);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    peer = 1 - rank;
    MPI_Win_create(map_pages(THREADS * PAGES), (MPI_Aint) (THREADS * PAGES * PAGE), 1,
                   MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);

    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++)
        CHECK_OK(pthread_create(&threads[i], NULL, put_and_get, (void *) i));
    for (int i = 0; i < THREADS; i++)
        CHECK_OK(pthread_join(threads[i], NULL));

    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    MPI_Finalize();
    return 0;
}
